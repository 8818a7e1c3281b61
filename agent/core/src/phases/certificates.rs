//! Keeping the certificates that this node issues for itself.

use super::files;
use crate::finding::{Code, Finding};
use crate::pki::{Certificate, Issued, Secret, Standing, Wanted};
use crate::ports::{Outcome, Ports};
use std::{fmt, time::SystemTime};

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
    /// What is on the disk if that is good, and otherwise what to do.
    pub(crate) async fn read(&self, ports: &Ports, verified: &mut Verified) -> Outcome<Result<Issued, Issue>> {
        let found = self.holder.read(ports).await?;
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
