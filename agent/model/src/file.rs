//! A file that the agent is to write.

use agent_ports::Content;

pub(crate) const NOTICE: &str = "# Written by bootstrap-agent, which undoes edits. Change cluster.toml instead.\n";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    pub path: String,
    pub content: Content,
}

impl File {
    pub fn new(path: impl Into<String>, content: Content) -> Self {
        Self {
            path: path.into(),
            content,
        }
    }

    /// A file in a format whose comments begin with `#`.
    pub(crate) fn commented(path: impl Into<String>, text: impl std::fmt::Display) -> Self {
        Self::new(path, Content::public(format!("{NOTICE}{text}")))
    }
}
