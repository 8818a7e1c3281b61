//! Keeping the certificates that this node issues for itself.

use super::files;
use crate::finding::{Code, Finding};
use crate::names::InstanceId;
use crate::pki::{Certificate, Issued, Secret, Standing, Wanted};
use crate::ports::{Outcome, Ports};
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
pub struct Verified(Vec<(Wanted, Issued, Option<Certificate>)>);

impl Verified {
    fn certificate(&mut self, wanted: &Wanted, issued: &Issued) -> Option<Certificate> {
        if let Some((.., certificate)) = self.0.iter().find(|known| known.0 == *wanted && known.1 == *issued) {
            return certificate.clone();
        }
        let certificate = wanted.authority.verify(&wanted.subject, issued);
        self.0.retain(|known| known.0.holder != wanted.holder);
        self.0.push((wanted.clone(), issued.clone(), certificate.clone()));
        certificate
    }
}

/// How much sooner than others this instance renews. A renewal restarts programs, and control planes that started
/// together must not do that together. All of one node's certificates share it, so that the node restarts them once.
fn head_start(instance: &InstanceId) -> Duration {
    let [first, second, ..]: [u8; 32] = Sha256::digest(instance.as_bytes()).into();
    LONGEST_HEAD_START * u32::from(u16::from_be_bytes([first, second])) / u32::from(u16::MAX)
}

impl Wanted {
    /// What is on the disk if that is good, and otherwise what to do.
    pub(crate) async fn read(
        &self,
        ports: &Ports,
        instance: &InstanceId,
        verified: &mut Verified,
    ) -> Outcome<Result<Issued, Issue>> {
        let issue = |renews| Err(Issue { wanted: self.clone().into(), renews });
        let Some(issued) = self.holder.read(ports).await? else { return Ok(issue(None)) };
        let certificate = verified.certificate(self, &issued);
        Ok(match Standing::of(certificate.as_ref(), ports.host.now(), head_start(instance)) {
            Standing::Good => Ok(issued),
            Standing::Due => issue(Some(issued.key)),
            Standing::Unusable => issue(None),
        })
    }
}

impl Issue {
    pub fn is_renewal(&self) -> bool {
        self.renews.is_some()
    }

    pub async fn apply(&self, ports: &Ports) -> Result<(), Finding> {
        let issued = self.wanted.authority.issue(&self.wanted.subject, self.renews.as_ref(), ports.host.now());
        for file in self.wanted.holder.files(&issued.map_err(|why| Finding::new(Code::PkiInvalid, why))?) {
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
