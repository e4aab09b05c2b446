//! `amqplug plugin new`: writes a starter project from `templates/`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, DirEntry, include_dir};

use crate::cli::table::print;

static TEMPLATES: Dir = include_dir!("$CARGO_MANIFEST_DIR/templates");
static WIT: Dir = include_dir!("$CARGO_MANIFEST_DIR/wit");

#[derive(clap::Args)]
pub struct Args {
    /// The folder to create. Its last part names the plugin
    #[arg(value_name = "NAME")]
    folder: PathBuf,

    /// The language to write the plugin in
    #[arg(long, value_enum, default_value = "rust")]
    lang: Language,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Language {
    Rust,
    #[value(alias = "py")]
    Python,
    #[value(alias = "javascript")]
    Js,
    #[value(alias = "typescript")]
    Ts,
    Go,
    C,
}

impl Language {
    /// Its folder in `templates/`, and the file to edit there.
    fn template(self) -> (&'static str, &'static str) {
        match self {
            Self::Rust => ("rust", "src/lib.rs"),
            Self::Python => ("python", "plugin.py"),
            Self::Js => ("js", "plugin.js"),
            Self::Ts => ("ts", "plugin.ts"),
            Self::Go => ("go", "filter/filter.go"),
            Self::C => ("c", "plugin.c"),
        }
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        let Self { folder, lang } = &self;
        let name = folder.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        ensure!(
            is_valid_name(name),
            "{folder:?} cannot name a plugin: use up to 64 of a-z, 0-9, - and _, starting with a letter"
        );
        let is_free = fs::read_dir(folder).map_or(!folder.exists(), |mut entries| entries.next().is_none());
        ensure!(is_free, "{} already exists and is not an empty folder", folder.display());

        let (template, source) = lang.template();
        let fill = |text: &str| text.replace("{{name}}", name).replace("{{source}}", source);
        let write = || -> Result<()> {
            for template in ["common", template] {
                unpack(TEMPLATES.get_dir(template).context("this binary lacks the template")?, folder, &fill)?;
            }
            unpack(&WIT, &folder.join("wit"), &fill)?;
            if *lang == Language::Rust {
                symlink("../wit", folder.join("sdk/wit"))?;
            }
            Ok(())
        };
        write().with_context(|| format!("cannot write the project in {}", folder.display()))?;

        let folder = folder.display();
        print(&format!(
            "Created {folder}. The filter is in {source}. Next:\n\n  cd {folder}\n  ./build\n  \
             amqplug plugin test {name}.wasm cases.toml\n  amqplug plugin load {name}.wasm --watch\n"
        ))
    }
}

/// The name goes into source code, a package manifest and metric names.
fn is_valid_name(name: &str) -> bool {
    name.len() <= 64
        && name.starts_with(|first: char| first.is_ascii_lowercase())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
}

fn unpack(template: &Dir, folder: &Path, fill: &dyn Fn(&str) -> String) -> Result<()> {
    fs::create_dir_all(folder)?;
    for entry in template.entries() {
        let name = entry.path().file_name().unwrap_or_default().to_string_lossy();
        // Git and Cargo would act on these files under their real names, and leave them out of the package.
        let path = folder.join(if name == "gitignore.in" { ".gitignore" } else { name.trim_end_matches(".in") });
        match entry {
            DirEntry::Dir(inner) => unpack(inner, &path, fill)?,
            DirEntry::File(file) => {
                let text = file.contents_utf8().map(fill);
                fs::write(&path, text.as_ref().map_or(file.contents(), String::as_bytes))?;
                if file.contents().starts_with(b"#!/") {
                    fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
                }
            }
        }
    }
    Ok(())
}
