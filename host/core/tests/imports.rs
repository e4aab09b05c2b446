//! Imports inside the core run one way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// From the bottom up. A module may import only those before it.
const LAYERS: &[&str] = &[
    "frame",
    "id",
    "steps",
    "lazy",
    "charge",
    "buffer",
    "ledger",
    "timers",
    "names",
    "policy",
    "report",
    "close_reason",
    "rabbitmq",
    "message",
    "header_edit",
    "batch",
    "returns",
    "caller",
    "fingerprint",
    "journal",
    "history",
    "traffic",
    "cutover",
    "metrics",
    "upstream",
    "settings",
    "memory",
    "turns",
    "shared",
    "loss_log",
    "tap",
    "socket",
    "context",
    "recovery",
    "session",
    "link",
    "pool",
    "channel",
    "client",
    "clients",
    "inspect",
    "survey",
    "core",
];

type Module = Vec<String>;

/// The source of each module, without its tests.
fn read_modules(folder: &Path, parent: &[String], modules: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module = if name == "mod" { parent.to_vec() } else { [parent, &[name.into()]].concat() };
        if ["lib", "sim", "testing", "tests"].contains(&name) {
        } else if path.is_dir() {
            read_modules(&path, &module, modules);
        } else {
            let source = fs::read_to_string(&path).unwrap();
            modules.insert(module, source.split("#[cfg(test)]\nmod tests {").next().unwrap().into());
        }
    }
}

/// The modules that the paths in `source` lead to. A name in braces is taken to follow the last `::{`.
fn imports(module: &Module, source: &str, known: &BTreeMap<Module, String>) -> BTreeSet<Module> {
    let mut found = BTreeSet::new();
    let code: String = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join(" ");
    let mut prefix = "";
    for word in code.split_inclusive(|c: char| !(c.is_alphanumeric() || "_:".contains(c))) {
        let path = word.trim_end_matches(|c: char| !(c.is_alphanumeric() || "_:".contains(c)));
        if word.ends_with("::{") {
            prefix = path;
            continue;
        }
        let full = format!("{prefix}{path}");
        let mut parts = full.split("::").peekable();
        let mut target = match parts.next_if(|&first| first == "crate" || first == "super") {
            Some("crate") => Vec::new(),
            Some(_) => module[..module.len() - 1].to_vec(),
            None => module.clone(),
        };
        while let Some(part) = parts.next_if(|&part| known.contains_key(&[&target[..], &[part.into()]].concat())) {
            target.push(part.into());
        }
        if !path.is_empty() && full.contains("::") && target != *module && !target.is_empty() {
            found.insert(target);
        }
        if word.ends_with(';') {
            prefix = "";
        }
    }
    found
}

fn import_graph() -> BTreeMap<Module, BTreeSet<Module>> {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut modules);
    modules.iter().map(|(module, source)| (module.clone(), imports(module, source, &modules))).collect()
}

#[test]
fn a_module_imports_only_the_layers_below_it() {
    let layer = |module: &Module| LAYERS.iter().position(|name| *name == module[0]).expect("a module is in no layer");
    let graph = import_graph();
    assert!(graph[&vec!["channel".into(), "pin".into()]].contains(&vec!["rabbitmq".into(), "hazards".into()]));
    for (module, imported) in graph.iter().flat_map(|(module, all)| all.iter().map(move |it| (module, it))) {
        assert!(layer(imported) <= layer(module), "{module:?} imports {imported:?}, which is above it");
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut graph = import_graph();
    while let Some(leaf) = graph.iter().find(|(_, imports)| imports.is_empty()).map(|(module, _)| module.clone()) {
        graph.remove(&leaf);
        graph.values_mut().for_each(|imports| _ = imports.remove(&leaf));
    }
    // All that is left leads into a circle, so a long enough walk ends in one.
    let walk = std::iter::successors(graph.keys().next(), |module| graph[*module].first());
    let circle: BTreeSet<_> = walk.skip(graph.len()).take(graph.len()).map(|module| module.join("::")).collect();
    assert!(circle.is_empty(), "these import each other: {circle:?}");
}
