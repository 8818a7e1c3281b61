//! The files in which a certificate and its key are kept.

use super::{Authority, Issued, Subject, kubeconfig};
use crate::file::File;
use agent_ports::Content;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub authority: Authority,
    pub subject: Subject,
    pub holder: Holder,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    Pair {
        certificate: String,
        key: String,
        owner: Option<u32>,
    },
    Kubeconfig {
        path: String,
        cluster: String,
        user: String,
        server: String,
        ca: String,
        owner: Option<u32>,
    },
}

impl Holder {
    /// `.crt` and `.key` are added to `stem`.
    pub fn pair(stem: &str) -> Self {
        Self::Pair {
            certificate: format!("{stem}.crt"),
            key: format!("{stem}.key"),
            owner: None,
        }
    }

    pub fn owned_by(mut self, user: u32) -> Self {
        let (Self::Pair { owner, .. } | Self::Kubeconfig { owner, .. }) = &mut self;
        *owner = Some(user);
        self
    }

    pub fn path(&self) -> &str {
        let (Self::Pair { certificate: path, .. } | Self::Kubeconfig { path, .. }) = self;
        path
    }

    pub fn files(&self, issued: &Issued) -> Vec<File> {
        match self {
            Self::Pair {
                certificate,
                key,
                owner,
            } => vec![
                File::new(key, Content::private(issued.key.expose()).owned_by(*owner)),
                File::new(certificate, Content::public(&*issued.certificate).owned_by(*owner)),
            ],
            Self::Kubeconfig {
                path,
                cluster,
                user,
                server,
                ca,
                owner,
            } => {
                let text = kubeconfig::self_contained(cluster, user, (server, ca), issued);
                vec![File::new(path, Content::private(text.expose()).owned_by(*owner))]
            }
        }
    }
}
