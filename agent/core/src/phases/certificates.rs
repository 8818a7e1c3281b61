//! Keeping the certificates that this node issues for itself.

use super::files;
use crate::finding::{Code, Finding};
use crate::kubeconfig;
use crate::pki::{Authority, Certificate, Issued, Secret, Standing, Subject};
use crate::ports::{Content, Outcome, Ports};
use crate::render::File;
use std::{fmt, time::SystemTime};

#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub authority: Authority,
    pub subject: Subject,
    pub holder: Holder,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Holder {
    /// A path, to which `.crt` and `.key` are added.
    Pair(String),
    Kubeconfig {
        path: String,
        cluster: String,
        server: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Issue {
    wanted: Box<Wanted>,
    /// A renewal keeps the key, so that the two files never disagree under a program that reloads them.
    renews: Option<Secret>,
}

/// What was last found in each holder, so that a pass checks no signature that an earlier one did.
#[derive(Default)]
pub struct Verified(Vec<(Wanted, Issued, Option<Certificate>)>);

impl Verified {
    fn standing(&mut self, wanted: &Wanted, issued: &Issued, now: SystemTime) -> Standing {
        if let Some((.., certificate)) = self.0.iter().find(|known| known.0 == *wanted && known.1 == *issued) {
            return Standing::of(certificate.as_ref(), now);
        }
        let certificate = wanted.authority.verify(&wanted.subject, issued);
        let standing = Standing::of(certificate.as_ref(), now);
        self.0.retain(|known| known.0.holder != wanted.holder);
        self.0.push((wanted.clone(), issued.clone(), certificate));
        standing
    }
}

impl Wanted {
    fn files(&self, issued: &Issued) -> Vec<File> {
        match &self.holder {
            Holder::Pair(stem) => vec![
                File::new(format!("{stem}.key"), Content::private(issued.key.expose())),
                File::new(format!("{stem}.crt"), Content::public(&*issued.certificate)),
            ],
            Holder::Kubeconfig { path, cluster, server } => {
                let server = (server.as_str(), self.authority.certificates.as_str());
                let text = kubeconfig::self_contained(cluster, &self.subject.name, server, issued);
                vec![File::new(path, Content::private(text.expose()))]
            }
        }
    }

    /// What is on the disk if that is good, and otherwise what to do.
    pub async fn read(&self, ports: &Ports, verified: &mut Verified) -> Outcome<Result<Issued, Issue>> {
        let found = match &self.holder {
            Holder::Pair(stem) => {
                let (certificate, key) =
                    (ports.files.read(&format!("{stem}.crt")).await?, ports.files.read(&format!("{stem}.key")).await?);
                let pair = certificate.zip(key).filter(|(_, key)| key.mode == 0o600);
                pair.map(|(certificate, key)| Issued { certificate: certificate.text(), key: Secret::new(key.text()) })
            }
            Holder::Kubeconfig { path, .. } => ports.files.read(path).await?.and_then(|file| {
                kubeconfig::embedded(&file.bytes).filter(|issued| self.files(issued) == [File::new(path, file)])
            }),
        };
        let issue = |renews| Err(Issue { wanted: self.clone().into(), renews });
        Ok(match found.map(|issued| (verified.standing(self, &issued, ports.host.now()), issued)) {
            Some((Standing::Good, issued)) => Ok(issued),
            Some((Standing::Due, issued)) => issue(Some(issued.key)),
            Some((Standing::Unusable, _)) | None => issue(None),
        })
    }
}

impl Issue {
    pub fn is_renewal(&self) -> bool {
        self.renews.is_some()
    }

    pub async fn apply(&self, ports: &Ports) -> Result<(), Finding> {
        let issued = self.wanted.authority.issue(&self.wanted.subject, self.renews.as_ref(), ports.host.now());
        for file in self.wanted.files(&issued.map_err(|why| Finding::new(Code::PkiInvalid, why))?) {
            files::install(ports, &file).await?;
        }
        Ok(())
    }
}

impl fmt::Display for Issue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.is_renewal() { "renew" } else { "issue" };
        match &self.wanted.holder {
            Holder::Pair(stem) => write!(f, "{verb} {stem}.crt"),
            Holder::Kubeconfig { path, .. } => write!(f, "{verb} {path}"),
        }
    }
}
