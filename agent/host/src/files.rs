//! Files, written so that a power cut leaves either the old content or the new.

use crate::{blocking, if_exists, names_in};
use agent_core::ports::{Content, Files, Outcome};
use async_trait::async_trait;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Nothing that the agent reads comes near this.
const LARGEST: u64 = 4 << 20;

pub struct LinuxFiles;

#[async_trait]
impl Files for LinuxFiles {
    async fn read(&self, path: &str) -> Outcome<Option<Content>> {
        let owned = PathBuf::from(path);
        blocking("read", path, move || if_exists(read(&owned))).await
    }

    async fn write(&self, path: &str, content: &Content) -> Outcome<()> {
        let (owned, content) = (PathBuf::from(path), content.clone());
        blocking("write", path, move || write(&owned, &content)).await
    }

    async fn remove(&self, path: &str) -> Outcome<()> {
        let owned = PathBuf::from(path);
        blocking("remove", path, move || if_exists(fs::remove_file(&owned))?.map_or(Ok(()), |()| sync_parent(&owned)))
            .await
    }

    async fn list(&self, directory: &str) -> Outcome<Vec<String>> {
        let owned = PathBuf::from(directory);
        blocking("list", directory, move || names_in(owned)).await
    }
}

fn read(path: &Path) -> io::Result<Content> {
    let file = File::open(path)?;
    let mut content = Content { bytes: Vec::new(), mode: file.metadata()?.permissions().mode() & 0o7777 };
    match file.take(LARGEST + 1).read_to_end(&mut content.bytes)? as u64 {
        ..=LARGEST => Ok(content),
        _ => Err(io::Error::other("it is larger than the limit of 4 MiB")),
    }
}

fn write(path: &Path, content: &Content) -> io::Result<()> {
    let name = path.file_name().ok_or_else(|| io::Error::other("the path has no file name"))?;
    // In the same directory, or containerd would miss the rename. Its ending is one that no program loads,
    // and it is always the same, so that a crash leaves at most one behind.
    let temporary = path.with_file_name(format!(".{}.agent-new", name.display()));
    create_parents(path)?;
    if_exists(fs::remove_file(&temporary))?;
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&temporary)?;
    file.write_all(&content.bytes)?;
    file.set_permissions(Permissions::from_mode(content.mode))?;
    file.sync_all()?;
    fs::rename(&temporary, path)?;
    sync_parent(path)
}

fn create_parents(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|parent| !parent.as_os_str().is_empty() && !parent.is_dir()) else {
        return Ok(());
    };
    create_parents(parent)?;
    DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
    sync_parent(parent)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")))?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_write_survives_its_own_half_made_file() {
        let directory = tempfile::tempdir().unwrap();
        let folder = format!("{}/a/b", directory.path().display());
        let path = format!("{folder}/file");
        assert_eq!(LinuxFiles.read(&path).await, Ok(None));
        LinuxFiles.write(&path, &Content::public("old")).await.unwrap();
        fs::write(format!("{folder}/.file.agent-new"), "half").unwrap();
        LinuxFiles.write(&path, &Content::private("new")).await.unwrap();
        assert_eq!(LinuxFiles.read(&path).await, Ok(Some(Content::private("new"))));
        assert_eq!(LinuxFiles.list(&folder).await.unwrap(), ["file"]);
        assert!(LinuxFiles.read(&folder).await.is_err(), "an unreadable path is not an absent one");
    }
}
