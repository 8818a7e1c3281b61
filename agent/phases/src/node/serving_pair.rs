//! The self-signed certificate with which a kubelet serves that joins by token.
//!
//! kubelet would make it itself, from two new RSA keys, which are slow to make. It keeps one that it finds.

use crate::shared::files;
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::pki::{Authority, Subject, Usage};
use agent_model::plan::NodePlan;
use agent_ports::{Content, PortResult, Ports, paths};

const KEY: &str = paths::KUBELET_SERVING_PAIR[0];
const CERTIFICATE: &str = paths::KUBELET_SERVING_PAIR[1];

pub enum PairState {
    Absent,
    Whole,
    /// kubelet never starts on a blank file or on half a pair. Holds the next file to remove: the key goes first, so
    /// that a crash in between leaves a state that is still recognised.
    Broken(&'static str),
}

pub async fn state(ports: &Ports) -> PortResult<PairState> {
    let is_blank = async |path| PortResult::Ok(ports.files.read(path).await?.map(|file| file.is_blank()));
    Ok(match (is_blank(KEY).await?, is_blank(CERTIFICATE).await?) {
        (None, None) => PairState::Absent,
        (Some(false), Some(false)) => PairState::Whole,
        (None, Some(_)) => PairState::Broken(CERTIFICATE),
        (Some(_), _) => PairState::Broken(KEY),
    })
}

/// Like kubelet's own, it lasts a year, names the node, and comes with a CA whose key is thrown away.
pub async fn make(ports: &Ports, node: &NodePlan) -> Result<(), Finding> {
    let (name, now) = (&node.name, ports.host.now());
    let failed = |why| Finding::new(Code::PkiInvalid, why);
    let authority = Authority::generate("kubelet-ca", now).map_err(failed)?;
    let subject = Subject::new(name, None, Usage::Server(vec![name.clone()]));
    let issued = authority.issue(&subject, None, now).map_err(failed)?;
    files::install(ports, &File::new(KEY, Content::private(issued.key.expose()))).await?;
    let chain = Content::public(issued.certificate + &authority.certificates);
    files::install(ports, &File::new(CERTIFICATE, chain)).await
}
