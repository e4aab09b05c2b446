//! Writes the templates' C, Go and TypeScript bindings from the WIT. With `--check` it fails if they differ.

mod typescript;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use wasm_encoder::{CustomSection, Section};
use wit_bindgen_core::wit_parser::{Resolve, WorldId};
use wit_bindgen_core::{Files, WorldGenerator};
use wit_component::StringEncoding;

type Folder = BTreeMap<PathBuf, Vec<u8>>;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    ensure!(arguments.is_empty() || arguments == ["--check"], "usage: bindings [--check]");
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut resolve = Resolve::default();
    let (package, _) = resolve.push_path(root.join("wit"))?;
    let world = resolve.select_world(&[package], Some("message-filter"))?;

    let ts = [("wit.d.ts".into(), typescript::declarations(&resolve, package)?.into())].into();
    for (name, wanted) in [("c", c(&resolve, world)?), ("ts", ts), ("go", go(&resolve, world)?)] {
        let folder = root.join("host/templates").join(name).join("bindings");
        if read(&folder, &folder)? == wanted {
            continue;
        }
        ensure!(
            arguments.is_empty(),
            "host/templates/{name}/bindings does not match the WIT; run: cargo run --manifest-path tests/bindings/Cargo.toml"
        );
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        for (path, content) in wanted.iter().map(|(path, content)| (folder.join(path), content)) {
            fs::create_dir_all(path.parent().unwrap_or(&folder))?;
            fs::write(path, content)?;
        }
    }
    Ok(())
}

fn generate(mut generator: Box<dyn WorldGenerator>, resolve: &Resolve, world: WorldId) -> Result<Folder> {
    let mut files = Files::default();
    generator.generate(&mut resolve.clone(), world, &mut files)?;
    Ok(files.iter().map(|(name, content)| (name.into(), content.into())).collect())
}

fn c(resolve: &Resolve, world: WorldId) -> Result<Folder> {
    generate(wit_bindgen_c::Opts { rename_world: Some("plugin".into()), ..Default::default() }.build(), resolve, world)
}

/// With the section that says which world a module is for, since Go's linker cannot add one.
fn go(resolve: &Resolve, world: WorldId) -> Result<Folder> {
    let options = wit_bindgen_go::Opts {
        // Or the result would depend on whether gofmt is installed.
        format: wit_bindgen_go::Format::False,
        pkg_name: Some("guest/bindings".into()),
        export_pkg_name: Some("guest".into()),
        ..Default::default()
    };
    let (mut files, mut section) = (generate(options.build(), resolve, world)?, Vec::new());
    let data = wit_component::metadata::encode(resolve, world, StringEncoding::UTF8, None)?;
    CustomSection { name: "component-type:plugin".into(), data: data.into() }.append_to(&mut section);
    files.insert("component-type.section".into(), section);
    Ok(files)
}

fn read(folder: &Path, base: &Path) -> Result<Folder> {
    let mut files = Folder::new();
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let path = entry?.path();
        match path.is_dir() {
            true => files.extend(read(&path, base)?),
            false => files.extend([(path.strip_prefix(base)?.into(), fs::read(&path)?)]),
        }
    }
    Ok(files)
}
