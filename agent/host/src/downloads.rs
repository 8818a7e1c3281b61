//! Fetching, hashing and unpacking programs.

use crate::network::http;
use crate::{blocking, files};
use agent_ports::fault::{Fault, Kind, chain};
use agent_ports::{Downloads, Entry, PortResult};
use async_trait::async_trait;
use flate2::read::MultiGzDecoder;
use sha2::{Digest, Sha256};
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::io::AsyncWriteExt;

/// The size limit for a download, and for what it unpacks to. Past this, a mirror would only be filling the disk.
const LARGEST: u64 = 2 << 30;
const TOO_LARGE: &str = "it is larger than the limit of 2 GiB";

pub struct LinuxDownloads;

#[async_trait]
impl Downloads for LinuxDownloads {
    async fn fetch(&self, url: &str, to: &str) -> PortResult<()> {
        // A query may hold a signature.
        let shown = url.split('?').next().unwrap_or_default();
        let unreachable = |error| http::unreachable("GET", shown, error);
        let unwritten = |error| Fault::local("write", to, error);
        let client = reqwest::Client::builder()
            .connect_timeout(Duration::from_secs(10))
            .read_timeout(Duration::from_secs(30));
        let client = client
            .build()
            .map_err(|error| Fault::local("download", shown, chain(&error)))?;
        let mut reply = client.get(url).send().await.map_err(unreachable)?;
        if !reply.status().is_success() {
            return Err(Fault::new(
                Kind::Local,
                "download",
                shown,
                format!("status {}", reply.status()),
            ));
        }
        let mut file = tokio::fs::File::create(to).await.map_err(unwritten)?;
        let mut length = 0;
        while let Some(chunk) = reply.chunk().await.map_err(unreachable)? {
            length += chunk.len() as u64;
            if length > LARGEST {
                return Err(Fault::local("download", shown, TOO_LARGE));
            }
            file.write_all(&chunk).await.map_err(unwritten)?;
        }
        file.flush().await.map_err(unwritten)
    }

    async fn sha256(&self, path: &str) -> PortResult<String> {
        let owned = PathBuf::from(path);
        let work = move || {
            let mut file = File::open(owned)?;
            let mut hash = Sha256::new();
            let mut buffer = vec![0; 1 << 16];
            while let length @ 1.. = file.read(&mut buffer)? {
                hash.update(&buffer[..length]);
            }
            Ok(hex::encode(hash.finalize()))
        };
        blocking("read", path, work).await
    }

    async fn unpack(&self, path: &str, directory: &str, name: &str) -> PortResult<()> {
        let [file, directory, name] = [path, directory, name].map(PathBuf::from);
        blocking("unpack", path, move || unpack(&file, &directory, &name)).await
    }

    async fn entry(&self, path: &str) -> PortResult<Entry> {
        match tokio::fs::read_link(path).await {
            Ok(target) => Ok(Entry::Link(target.to_string_lossy().into())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Entry::Absent),
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(Entry::Other),
            Err(error) => Err(Fault::local("look at", path, error)),
        }
    }

    async fn link(&self, path: &str, target: &str) -> PortResult<()> {
        let [link, target] = [path, target].map(PathBuf::from);
        blocking("link", path, move || {
            files::replace(&link, |temporary| symlink(target, temporary))
        })
        .await
    }

    async fn install(&self, from: &str, to: &str) -> PortResult<()> {
        let [source, target] = [from, to].map(PathBuf::from);
        blocking("install", to, move || {
            files::write(&target, File::open(source)?, 0o755, None)
        })
        .await
    }

    async fn rename(&self, from: &str, to: &str) -> PortResult<()> {
        let [source, target] = [from, to].map(PathBuf::from);
        blocking("rename", from, move || {
            fs::rename(source, &target).and_then(|()| files::sync_parent(&target))
        })
        .await
    }
}

/// Only the last part of a member's name is used, and no link is made, so nothing can be written elsewhere.
fn unpack(path: &Path, directory: &Path, name: &Path) -> io::Result<()> {
    let mut source = BufReader::new(File::open(path)?);
    let mut room = LARGEST;
    fs::create_dir_all(directory)?;
    let mut install = |name: &Path, program: &mut dyn Read| {
        let mut file =
            File::create_new(directory.join(name)).map_err(|error| io::Error::other(format!("{name:?}: {error}")))?;
        room = room
            .checked_sub(io::copy(&mut program.take(room + 1), &mut file)?)
            .ok_or(io::Error::other(TOO_LARGE))?;
        file.set_permissions(Permissions::from_mode(0o755))
    };
    if !source.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        return install(name, &mut source);
    }
    for member in tar::Archive::new(MultiGzDecoder::new(source)).entries()? {
        let mut member = member?;
        let is_program = member.header().entry_type().is_file() && member.header().mode()? & 0o111 != 0;
        let name = member
            .path()?
            .file_name()
            .and_then(|name| name.to_str())
            .map(PathBuf::from);
        if let Some(name) = name.filter(|_| is_program) {
            install(&name, &mut member)?;
        }
    }
    fs::read_dir(directory)?
        .next()
        .map(drop)
        .ok_or(io::Error::other("the archive holds no executable file"))
}
