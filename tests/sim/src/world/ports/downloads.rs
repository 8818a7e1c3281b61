//! Mirrors, archives and links.

use super::{SimPorts, local_error};
use crate::cloud::ApiError;
use crate::sha256_hex;
use agent_ports::{Content, Downloads, Entry, PortResult};
use async_trait::async_trait;
use std::io::Read;

fn programs(name: &str, bytes: Vec<u8>) -> Vec<(String, Vec<u8>)> {
    if !bytes.starts_with(&[0x1f, 0x8b]) {
        return vec![(name.into(), bytes)];
    }
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&bytes[..]));
    let files = archive
        .entries()
        .unwrap()
        .flatten()
        .filter(|it| it.header().entry_type().is_file());
    let read = |mut member: tar::Entry<_>| {
        let mut bytes = Vec::new();
        member.read_to_end(&mut bytes).unwrap();
        (
            member.path().unwrap().file_name().unwrap().to_string_lossy().into(),
            bytes,
        )
    };
    files
        .filter(|it| it.header().mode().unwrap() & 0o111 != 0)
        .map(read)
        .collect()
}

#[async_trait]
impl Downloads for SimPorts {
    async fn fetch(&self, url: &str, to: &str) -> PortResult<()> {
        self.call("web:Download", url, |state| {
            let bytes = state
                .web
                .get(url)
                .cloned()
                .ok_or(ApiError::new(404, "", "status 404"))?;
            state
                .write_file(&self.instance, to, Content::private(bytes))
                .map_err(local_error)
        })
        .await
    }

    async fn sha256(&self, path: &str) -> PortResult<String> {
        self.on_host("files:GetHash", path, |state, id| {
            Ok(sha256_hex(state.read_file(id, path)?.ok_or("No such file")?.bytes))
        })
        .await
    }

    async fn unpack(&self, path: &str, directory: &str, name: &str) -> PortResult<()> {
        self.on_host("files:Unpack", path, |state, id| {
            let programs = programs(name, state.read_file(id, path)?.ok_or("No such file")?.bytes);
            programs.first().ok_or("the archive holds no executable file")?;
            let install =
                |(name, bytes)| state.write_file(id, &format!("{directory}/{name}"), Content::new(bytes, 0o755));
            programs.into_iter().try_for_each(install)
        })
        .await
    }

    async fn entry(&self, path: &str) -> PortResult<Entry> {
        self.local("files:GetLink", path, |machine| {
            let other = if machine.files.contains_key(path) {
                Entry::Other
            } else {
                Entry::Absent
            };
            Ok(machine.symlinks.get(path).cloned().map_or(other, Entry::Link))
        })
        .await
    }

    async fn link(&self, path: &str, target: &str) -> PortResult<()> {
        self.on_host("files:Link", path, |state, id| {
            state.check_link(id, path, target);
            state.machine(id).files.remove(path);
            Ok(_ = state.machine(id).symlinks.insert(path.into(), target.into()))
        })
        .await
    }

    async fn install(&self, from: &str, to: &str) -> PortResult<()> {
        self.local("files:Install", to, |machine| {
            let program = machine.files.get(from).ok_or("No such file")?.bytes.clone();
            Ok(_ = machine.files.insert(to.into(), Content::new(program, 0o755)))
        })
        .await
    }

    async fn rename(&self, from: &str, to: &str) -> PortResult<()> {
        self.local("files:Move", to, |machine| {
            let file = machine.files.remove(from).ok_or("No such file")?;
            machine.symlinks.remove(to);
            Ok(_ = machine.files.insert(to.into(), file))
        })
        .await
    }
}
