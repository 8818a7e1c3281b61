//! Reading the add-ons that a config lists, from the files beside it.

use crate::output;
use agent_frontends::native::ClusterConfig;
use agent_model::addons::{ObjectName, objects_in};
use agent_model::problem::Problem;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// At any depth, in the order of their names. Hidden files are editors' and git's.
fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut files = Vec::new();
    for path in entries.iter().map(fs::DirEntry::path) {
        let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        if path.is_dir() {
            files.extend(files_in(&path)?);
        } else if ["yaml", "yml", "json"].contains(&&*ending) {
            files.push(path);
        }
    }
    Ok(files)
}

/// `file` is the config's own path.
pub fn read(config: &ClusterConfig, file: &Path) -> Result<Vec<Value>, Problem> {
    let mut objects = Vec::new();
    let mut sources = BTreeMap::new();
    for listed in &config.addons.manifests {
        let place = file.parent().unwrap_or(file).join(listed);
        let problem = |message: String| Problem::new(&place.display().to_string(), message);
        let files = if place.is_dir() {
            files_in(&place)
        } else {
            Ok(vec![place.clone()])
        };
        let count_before = objects.len();
        for path in files.map_err(|error| problem(error.to_string()))? {
            let source = path.display().to_string();
            let unread =
                |error| problem(format!("{error:#}")).suggest("the paths in `manifests` begin at the config's folder");
            let bytes = output::read(&path).map_err(unread)?;
            // A `helm template` that fails leaves such a file, and publishing that would prune the add-on.
            if agent_model::text::decode(&bytes).is_ok_and(|text| text.trim().is_empty()) {
                return Err(Problem::new(&source, "it is empty").suggest("to remove an add-on, delete its file"));
            }
            for object in objects_in(&source, &bytes)? {
                let name = ObjectName::of(&object);
                if let Some(first) = sources.insert(name.clone(), source.clone()) {
                    return Err(Problem::new(&source, format!("{name} is in {first} too")).suggest("keep one"));
                }
                objects.push(object);
            }
        }
        if objects.len() == count_before {
            return Err(problem("it holds no object".into()).suggest("to remove an add-on, take it out of `manifests`"));
        }
    }
    Ok(objects)
}
