//! Programs that are not in the image. No file here is ever held in memory.

use crate::Outcome;
use async_trait::async_trait;

#[async_trait]
pub trait Downloads: Send + Sync {
    /// Follows redirects, and uses the agent's proxy.
    async fn fetch(&self, url: &str, to: &str) -> Outcome<()>;
    async fn sha256(&self, path: &str) -> Outcome<String>;
    /// Makes `directory`, and puts there the executable files of a gzipped tar archive, without their folders.
    /// Any other file is one program, and gets `name`.
    async fn unpack(&self, path: &str, directory: &str, name: &str) -> Outcome<()>;
    /// Does not follow a link.
    async fn entry(&self, path: &str) -> Outcome<Entry>;
    /// Makes or replaces a symbolic link, in one step.
    async fn link(&self, path: &str, target: &str) -> Outcome<()>;
    /// Copies a program, in one step.
    async fn install(&self, from: &str, to: &str) -> Outcome<()>;
    /// Within one directory. It replaces what is at `to`, and follows no link.
    async fn rename(&self, from: &str, to: &str) -> Outcome<()>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Absent,
    Link(String),
    Other,
}
