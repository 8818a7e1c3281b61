//! The files in which a certificate and its key are kept.

use super::{Authority, Issued, Secret, Subject};
use crate::kubeconfig;
use crate::ports::{Content, Outcome, Ports};
use crate::render::File;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub authority: Authority,
    pub subject: Subject,
    pub holder: Holder,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    Pair { certificate: String, key: String, owner: Option<u32> },
    Kubeconfig { path: String, cluster: String, user: String, server: String, ca: String, owner: Option<u32> },
}

impl Holder {
    /// `.crt` and `.key` are added to `stem`.
    pub fn pair(stem: &str) -> Self {
        Self::Pair { certificate: format!("{stem}.crt"), key: format!("{stem}.key"), owner: None }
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
            Self::Pair { certificate, key, owner } => vec![
                File::new(key, Content::private(issued.key.expose()).owned_by(*owner)),
                File::new(certificate, Content::public(&*issued.certificate).owned_by(*owner)),
            ],
            Self::Kubeconfig { path, cluster, user, server, ca, owner } => {
                let text = kubeconfig::self_contained(cluster, user, (server, ca), issued);
                vec![File::new(path, Content::private(text.expose()).owned_by(*owner))]
            }
        }
    }

    /// What it holds, if that is kept as it should be.
    pub(crate) async fn read(&self, ports: &Ports) -> Outcome<Option<Issued>> {
        Ok(match self {
            Self::Pair { certificate, key, owner } => {
                let pair = ports.files.read(certificate).await?.zip(ports.files.read(key).await?);
                let pair = pair.filter(|(_, key)| key.mode == 0o600 && key.owner == *owner);
                pair.map(|(certificate, key)| Issued { certificate: certificate.text(), key: Secret::new(key.text()) })
            }
            Self::Kubeconfig { path, .. } => ports.files.read(path).await?.and_then(|file| {
                kubeconfig::embedded(&file.bytes).filter(|issued| self.files(issued) == [File::new(path, file)])
            }),
        })
    }
}
