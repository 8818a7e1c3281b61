//! Files, written so that a power cut leaves either the old content or the new.

use crate::{blocking, if_exists, names_in};
use agent_ports::{Content, Files, PortResult, SCRATCH_PREFIX, SnapshotFacts};
use async_trait::async_trait;
use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, PoisonError};

/// Nothing that the agent reads comes near this.
const LARGEST: u64 = 4 << 20;

const TAIL: u64 = 16 << 10;

pub struct LinuxFiles;

#[async_trait]
impl Files for LinuxFiles {
    async fn read(&self, path: &str) -> PortResult<Option<Content>> {
        let owned = PathBuf::from(path);
        blocking("read", path, move || if_exists(read(&owned))).await
    }

    async fn write(&self, path: &str, content: &Content) -> PortResult<()> {
        let owned = PathBuf::from(path);
        let content = content.clone();
        blocking("write", path, move || {
            write(&owned, &content.bytes[..], content.mode, content.owner)
        })
        .await
    }

    async fn write_if(&self, path: &str, content: &Content, expected: Option<&[u8]>) -> PortResult<bool> {
        let owned = PathBuf::from(path);
        let content = content.clone();
        let expected = expected.map(Vec::from);
        let work = move || {
            create_parents(&owned)?;
            let directory = File::open(parent(&owned))?;
            directory.lock()?;
            let is_as_expected = if_exists(read(&owned))?.map(|found| found.bytes) == expected;
            if is_as_expected {
                write(&owned, &content.bytes[..], content.mode, content.owner).map(|()| true)
            } else {
                Ok(false)
            }
        };
        blocking("write", path, work).await
    }

    async fn overwrite(&self, path: &str, content: &Content) -> PortResult<()> {
        let owned = PathBuf::from(path);
        let bytes = content.bytes.clone();
        let work = move || {
            // Cut to length afterwards, so that no reader finds it empty.
            let mut file = OpenOptions::new().write(true).open(owned)?;
            file.write_all(&bytes)?;
            file.set_len(bytes.len() as u64)?;
            file.sync_all()
        };
        blocking("write", path, work).await
    }

    async fn copy(&self, from: &str, to: &str) -> PortResult<()> {
        let paths = [from, to].map(PathBuf::from);
        blocking("copy", from, move || {
            write(&paths[1], File::open(&paths[0])?, 0o600, None)
        })
        .await
    }

    async fn move_directory(&self, from: &str, to: &str) -> PortResult<()> {
        let [source, target] = [from, to].map(PathBuf::from);
        let work = move || {
            nix::unistd::syncfs(File::open(&source)?)?;
            fs::rename(&source, &target)?;
            sync_parent(&target)
        };
        blocking("move", from, work).await
    }

    async fn remove_scratch(&self, path: &str) -> PortResult<()> {
        let owned = PathBuf::from(path);
        let work = move || {
            let is_scratch = owned
                .file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with(SCRATCH_PREFIX));
            if is_scratch {
                if_exists(fs::remove_dir_all(owned)).map(drop)
            } else {
                Err(io::Error::other("it is not a scratch directory"))
            }
        };
        blocking("remove", path, work).await
    }

    async fn tail(&self, path: &str) -> PortResult<String> {
        let owned = PathBuf::from(path);
        let work = move || {
            let mut file = File::open(owned)?;
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL)))?;
            file.take(TAIL).read_to_end(&mut bytes)?;
            Ok(String::from_utf8_lossy(&bytes).into())
        };
        blocking("read", path, work).await
    }

    async fn examine_snapshot(&self, path: &str) -> PortResult<SnapshotFacts> {
        let owned = PathBuf::from(path);
        blocking("examine", path, move || crate::etcd_snapshot::examine(&owned)).await
    }

    async fn remove(&self, path: &str) -> PortResult<()> {
        let owned = PathBuf::from(path);
        blocking("remove", path, move || {
            if_exists(fs::remove_file(&owned))?.map_or(Ok(()), |()| sync_parent(&owned))
        })
        .await
    }

    async fn list(&self, directory: &str) -> PortResult<Vec<String>> {
        let owned = PathBuf::from(directory);
        blocking("list", directory, move || names_in(owned)).await
    }

    async fn walk(&self, directory: &str) -> PortResult<Vec<String>> {
        let owned = directory.to_owned();
        blocking("list", directory, move || walk(owned)).await
    }
}

fn walk(top: String) -> io::Result<Vec<String>> {
    let (mut unread, mut files) = (vec![top], Vec::new());
    while let Some(directory) = unread.pop() {
        for name in names_in(&directory)? {
            let path = format!("{directory}/{name}");
            match if_exists(fs::symlink_metadata(&path))? {
                Some(entry) if entry.is_dir() => unread.push(path),
                Some(_) => files.push(path),
                // Gone since the listing, as every writer's temporary file soon is.
                None => {}
            }
        }
    }
    files.sort();
    Ok(files)
}

fn read(path: &Path) -> io::Result<Content> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let owner = Some(metadata.uid()).filter(|user| *user != nix::unistd::geteuid().as_raw());
    let mut content = Content::new([], metadata.mode() & 0o7777).owned_by(owner);
    match file.take(LARGEST + 1).read_to_end(&mut content.bytes)? as u64 {
        ..=LARGEST => Ok(content),
        _ => Err(io::Error::other("it is larger than the limit of 4 MiB")),
    }
}

pub(crate) fn write(path: &Path, mut content: impl Read, mode: u32, owner: Option<u32>) -> io::Result<()> {
    replace(path, |temporary| {
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(temporary)?;
        io::copy(&mut content, &mut file)?;
        if owner.is_some() {
            fchown(&file, owner, None)?;
        }
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()
    })
}

static BEING_REPLACED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
static TURN_ENDED: Condvar = Condvar::new();

/// The sole right to replace a path. Two writers would share a temporary file, and one could put the other's in place
/// before it is synced.
struct Turn<'a>(&'a Path);

impl<'a> Turn<'a> {
    fn wait_for(path: &'a Path) -> Self {
        let busy = BEING_REPLACED.lock().unwrap_or_else(PoisonError::into_inner);
        let mut busy = TURN_ENDED
            .wait_while(busy, |busy| busy.contains(path))
            .unwrap_or_else(PoisonError::into_inner);
        busy.insert(path.into());
        Self(path)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        BEING_REPLACED
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .remove(self.0);
        TURN_ENDED.notify_all();
    }
}

/// Gives `path` to what `make` makes beside it.
pub(crate) fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let name = path
        .file_name()
        .ok_or_else(|| io::Error::other("the path has no file name"))?;
    // In the same directory, or containerd would miss the rename. Its ending is one that no program loads,
    // and it is always the same, so that a crash leaves at most one behind.
    let temporary = path.with_file_name(format!(".{}.agent-new", name.display()));
    let _turn = Turn::wait_for(path);
    create_parents(path)?;
    if_exists(fs::remove_file(&temporary))?;
    if let Err(error) = make(&temporary).and_then(|()| fs::rename(&temporary, path)) {
        // It may hold part of a key, or be what filled the disk.
        fs::remove_file(&temporary).ok();
        return Err(error);
    }
    sync_parent(path)
}

fn create_parents(path: &Path) -> io::Result<()> {
    let Some(parent) = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty() && !parent.is_dir())
    else {
        return Ok(());
    };
    create_parents(parent)?;
    DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
    sync_parent(parent)
}

fn parent(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writers_of_one_path_take_turns() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        std::thread::scope(|scope| {
            for letter in [b'a', b'b'] {
                let path = &path;
                scope.spawn(move || {
                    for _ in 0..50 {
                        write(path, &[letter; 1000][..], 0o600, None).unwrap();
                        assert_eq!(fs::read(path).unwrap().len(), 1000);
                    }
                });
            }
        });
    }

    #[test]
    fn a_walk_outlasts_files_that_go_meanwhile() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().to_str().unwrap();
        let (lasting, fleeting) = (format!("{top}/lasting"), format!("{top}/folder/fleeting"));
        fs::write(&lasting, "").unwrap();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for _ in 0..2000 {
                    fs::create_dir(format!("{top}/folder")).unwrap();
                    fs::write(&fleeting, "").unwrap();
                    fs::remove_dir_all(format!("{top}/folder")).unwrap();
                }
            });
            while !writer.is_finished() {
                assert!(walk(top.into()).unwrap().contains(&lasting));
            }
        });
    }

    #[test]
    fn a_failed_write_leaves_nothing_behind() {
        let directory = tempfile::tempdir().unwrap();
        let folder = directory.path().join("folder");
        fs::create_dir(&folder).unwrap();
        let cut_short = b"half".chain(File::open(&folder).unwrap());
        assert!(write(&directory.path().join("file"), cut_short, 0o600, None).is_err());
        assert!(write(&folder, &b"whole"[..], 0o600, None).is_err());
        assert_eq!(names_in(&directory).unwrap(), ["folder"]);
    }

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
        assert!(
            LinuxFiles.read(&folder).await.is_err(),
            "an unreadable path is not an absent one"
        );
    }
}
