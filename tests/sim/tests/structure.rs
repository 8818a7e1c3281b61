//! The shape of the source: which crate may import which, and that no modules import each other in a circle.
#![allow(clippy::unwrap_used, reason = "a panic fails the test")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use syn::visit::{self, Visit};
use syn::{Item, ItemMod, ItemUse, UseTree};

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Each folder of `agent/`, and the only ones that it may import.
const LAYERS: [(&str, &str); 10] = [
    ("ports", ""),
    ("model", "ports"),
    ("clients", "ports model"),
    ("frontends", "ports model clients"),
    ("engine", "ports model"),
    ("phases", "ports model clients engine"),
    ("core", "ports model clients frontends engine phases"),
    ("aws", "ports"),
    ("host", "ports"),
    ("cli", "ports model clients frontends engine phases core aws host"),
];

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

#[test]
fn each_crate_imports_only_the_layers_below_it() {
    for folder in entries(&Path::new(PROJECT).join("agent")) {
        let (name, allowed) = LAYERS.iter().find(|(name, _)| folder.ends_with(name)).unwrap();
        let manifest: toml::Table = fs::read_to_string(folder.join("Cargo.toml")).unwrap().parse().unwrap();
        let dependencies = manifest["dependencies"].as_table().unwrap().keys();
        for imported in dependencies.filter_map(|dependency| dependency.strip_prefix("agent-")) {
            assert!(
                allowed.split(' ').any(|layer| layer == imported),
                "{name} must not import {imported}"
            );
        }
    }
}

/// From the crate's root.
type ModulePath = Vec<String>;

/// What one file names, outside its tests.
#[derive(Default)]
struct Module {
    /// The paths in its imports and in its code, as written.
    paths: Vec<Vec<String>>,
    /// Those in its imports.
    imports: Vec<Vec<String>>,
    items: BTreeSet<String>,
}

fn flatten(tree: &UseTree, prefix: &[String]) -> Vec<Vec<String>> {
    let with = |name: String| [prefix, &[name]].concat();
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &with(path.ident.to_string())),
        UseTree::Name(name) => vec![with(name.ident.to_string())],
        UseTree::Rename(rename) => vec![with(rename.ident.to_string())],
        UseTree::Glob(_) => vec![with("*".into())],
        UseTree::Group(group) => group.items.iter().flat_map(|tree| flatten(tree, prefix)).collect(),
    }
}

impl Visit<'_> for Module {
    fn visit_item_mod(&mut self, _: &ItemMod) {}

    fn visit_item_use(&mut self, import: &ItemUse) {
        self.imports.extend(flatten(&import.tree, &[]));
        self.paths.extend(flatten(&import.tree, &[]));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths
            .push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_item(&mut self, item: &Item) {
        let name = match item {
            Item::Const(item) => Some(&item.ident),
            Item::Enum(item) => Some(&item.ident),
            Item::Fn(item) => Some(&item.sig.ident),
            Item::Struct(item) => Some(&item.ident),
            Item::Trait(item) => Some(&item.ident),
            Item::Type(item) => Some(&item.ident),
            _ => None,
        };
        self.items.extend(name.map(ToString::to_string));
        visit::visit_item(self, item);
    }
}

#[derive(Default)]
struct Crate(BTreeMap<ModulePath, Module>);

impl Crate {
    fn read(&mut self, folder: &Path, parent: &[String]) {
        for entry in entries(folder) {
            let name = entry.file_stem().unwrap().to_str().unwrap();
            let child = [parent, &[name.into()]].concat();
            if entry.is_dir() {
                self.read(&entry, &child);
            } else if entry.extension().is_some_and(|ending| ending == "rs") {
                let path = if ["lib", "main", "mod"].contains(&name) {
                    parent.to_vec()
                } else {
                    child
                };
                self.add(path, &fs::read_to_string(&entry).unwrap());
            }
        }
    }

    fn add(&mut self, path: ModulePath, source: &str) {
        self.0
            .entry(path)
            .or_default()
            .visit_file(&syn::parse_file(source).unwrap());
    }

    /// The module that defines what `path` names in `from`, through any re-exports. For another crate's item, `from`.
    fn resolve(&self, from: &[String], path: &[String]) -> ModulePath {
        let Some((first, rest)) = path.split_first() else {
            return from.to_vec();
        };
        let child = [from, std::slice::from_ref(first)].concat();
        match first.as_str() {
            "crate" => return self.resolve(&[], rest),
            "self" => return self.resolve(from, rest),
            "super" => return self.resolve(&from[..from.len() - 1], rest),
            _ if self.0.contains_key(&child) => return self.resolve(&child, rest),
            _ => {}
        }
        for import in self.0.get(from).iter().flat_map(|module| &module.imports) {
            let (name, folder) = import.split_last().unwrap();
            // Another crate's path could lead back here, as in `use anyhow::anyhow`.
            let own_start = [from, &import[..1]].concat();
            if !["crate", "super"].contains(&import[0].as_str()) && !self.0.contains_key(&own_start) {
                continue;
            }
            if name == first && name != "*" {
                return self.resolve(from, import);
            }
            if name == "*"
                && self
                    .0
                    .get(&self.resolve(from, folder))
                    .is_some_and(|module| module.items.contains(first))
            {
                return self.resolve(from, folder);
            }
        }
        from.to_vec()
    }

    /// To its neighbours a folder is one module, so each import counts between the two that stand side by side.
    fn imports_between_neighbours(&self) -> BTreeSet<(String, String)> {
        let mut imports = BTreeSet::new();
        for (from, module) in &self.0 {
            for to in module.paths.iter().map(|path| self.resolve(from, path)) {
                if let Some(parting) = from.iter().zip(&to).position(|(a, b)| a != b) {
                    imports.insert((from[..=parting].join("::"), to[..=parting].join("::")));
                }
            }
        }
        imports
    }

    /// The imports that are left when all that begin or end a chain are taken away.
    fn circles(&self) -> BTreeSet<(String, String)> {
        let mut imports = self.imports_between_neighbours();
        loop {
            let before = imports.clone();
            imports.retain(|(from, to)| {
                before.iter().any(|other| other.1 == *from) && before.iter().any(|other| other.0 == *to)
            });
            if imports == before {
                return imports;
            }
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut folders = entries(&Path::new(PROJECT).join("agent"));
    folders.extend(["tests/real", "tests/sim", "vm-tests"].map(|folder| Path::new(PROJECT).join(folder)));
    let mut circles = Vec::new();
    for folder in folders {
        let mut source = Crate::default();
        source.read(&folder.join("src"), &[]);
        let name = folder.file_name().unwrap().display();
        circles.extend(
            source
                .circles()
                .iter()
                .map(|(from, to)| format!("{name}: {from} imports {to}")),
        );
    }
    assert!(circles.is_empty(), "{}", circles.join("\n"));
}

#[test]
fn a_circle_is_found_through_a_re_export() {
    let mut source = Crate::default();
    source.add(vec![], "pub use a::A;");
    source.add(vec!["a".into()], "pub struct A(crate::b::B);");
    source.add(vec!["b".into()], "pub struct B;");
    assert!(source.circles().is_empty());
    source.add(vec!["b".into()], "use crate::A;");
    assert_eq!(source.circles().len(), 2);
}
