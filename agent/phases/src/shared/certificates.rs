//! Keeping the certificates that this node issues for itself.

use super::files;
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::pki::{Certificate, Holder, Issued, Standing, Wanted, kubeconfig};
use agent_ports::names::InstanceId;
use agent_ports::{PortResult, Ports, Secret};
use sha2::{Digest, Sha256};
use std::{fmt, time::Duration};

const LONGEST_HEAD_START: Duration = Duration::from_secs(30 * 86_400);

#[derive(Clone, Debug, PartialEq)]
pub struct Issue {
    wanted: Box<Wanted>,
    /// A renewal keeps the key, so that the two files never disagree under a program that reloads them.
    renews: Option<Secret>,
}

/// What was last found in each holder, so that a pass checks no signature that an earlier one did.
#[derive(Default)]
pub struct Verified(Vec<Verification>);

struct Verification {
    wanted: Wanted,
    issued: Issued,
    /// `None` if what was issued is not what is wanted.
    certificate: Option<Certificate>,
}

/// How much sooner than others this instance renews. A renewal restarts programs, and control planes that started
/// together must not do that together. All of one node's certificates share it, so that the node restarts them once.
pub fn head_start(instance: &InstanceId) -> Duration {
    let [first, second, ..]: [u8; 32] = Sha256::digest(instance.as_bytes()).into();
    LONGEST_HEAD_START * u32::from(u16::from_be_bytes([first, second])) / u32::from(u16::MAX)
}

/// The certificate and key in a holder, if they are kept as they should be.
async fn held_by(ports: &Ports, holder: &Holder) -> PortResult<Option<Issued>> {
    Ok(match holder {
        Holder::Pair {
            certificate,
            key,
            owner,
        } => {
            let pair = ports.files.read(certificate).await?.zip(ports.files.read(key).await?);
            let pair = pair.filter(|(_, key)| key.mode == 0o600 && key.owner == *owner);
            pair.map(|(certificate, key)| Issued {
                certificate: certificate.text(),
                key: Secret::new(key.text()),
            })
        }
        Holder::Kubeconfig { path, .. } => ports.files.read(path).await?.and_then(|file| {
            kubeconfig::embedded(&file.bytes).filter(|issued| holder.files(issued) == [File::new(path, file)])
        }),
    })
}

impl Verified {
    /// What is on the disk if that is good, and otherwise what to do.
    pub async fn read(
        &mut self,
        ports: &Ports,
        instance: &InstanceId,
        wanted: &Wanted,
    ) -> PortResult<Result<Issued, Issue>> {
        let issue = |renews| Issue {
            wanted: wanted.clone().into(),
            renews,
        };
        let Some(issued) = held_by(ports, &wanted.holder).await? else {
            return Ok(Err(issue(None)));
        };
        let certificate = self.certificate(wanted, &issued);
        let standing = Standing::of(certificate.as_ref(), ports.host.now(), head_start(instance));
        Ok(match standing {
            Standing::Good => Ok(issued),
            Standing::Due => Err(issue(Some(issued.key))),
            Standing::Unusable => Err(issue(None)),
        })
    }

    fn certificate(&mut self, wanted: &Wanted, issued: &Issued) -> Option<Certificate> {
        let is_same = |known: &&Verification| known.wanted == *wanted && known.issued == *issued;
        if let Some(known) = self.0.iter().find(is_same) {
            return known.certificate.clone();
        }
        let certificate = wanted.authority.verify(&wanted.subject, issued);
        self.0.retain(|known| known.wanted.holder != wanted.holder);
        self.0.push(Verification {
            wanted: wanted.clone(),
            issued: issued.clone(),
            certificate: certificate.clone(),
        });
        certificate
    }
}

impl Issue {
    pub fn is_renewal(&self) -> bool {
        self.renews.is_some()
    }

    pub async fn apply(&self, ports: &Ports) -> Result<(), Finding> {
        let Wanted {
            authority,
            subject,
            holder,
        } = &*self.wanted;
        let issued = authority
            .issue(subject, self.renews.as_ref(), ports.host.now())
            .map_err(|why| Finding::new(Code::PkiInvalid, why))?;
        for file in holder.files(&issued) {
            files::install(ports, &file).await?;
        }
        Ok(())
    }
}

impl fmt::Display for Issue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.is_renewal() { "renew" } else { "issue" };
        write!(f, "{verb} {}", self.wanted.holder.path())
    }
}
