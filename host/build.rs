//! `include_dir!` does not tell Cargo which files it has read.

fn main() {
    println!("cargo::rerun-if-changed=console");
}
