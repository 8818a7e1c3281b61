//! Answering workers' requests for certificates, for the control plane on the host. It trusts every request.

use super::aws::SharedCloud;
use crate::harness::place::Place;
use agent_clients::join_requests::{Answer, Request, answer_key};
use agent_model::pki::{Authority, Subject};
use agent_model::store_layout::JOIN_REQUESTS;
use anyhow::{Context, Result, anyhow};
use std::fs;
use std::time::{Duration, SystemTime};

/// Each of three control planes would look every three seconds.
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

pub fn start(place: &Place, cloud: &SharedCloud) -> Result<()> {
    let pem = [fs::read(place.path("pki/ca.crt"))?, fs::read(place.path("pki/ca.key"))?];
    let authority = Authority::parse(&pem.concat()).map_err(|why| anyhow!(why))?;
    let cloud = cloud.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(BETWEEN_LOOKS);
            if let Err(error) = answer_all(&cloud, &authority) {
                eprintln!("the lab's signer: {error:#}");
            }
        }
    });
    Ok(())
}

fn answer_all(cloud: &SharedCloud, authority: &Authority) -> Result<()> {
    let mut cloud = cloud.lock();
    let requests = Vec::from_iter(cloud.objects.extract_if(.., |path, _| path.contains(JOIN_REQUESTS)));
    for (path, bytes) in requests {
        let (_, name) = path.split_once(JOIN_REQUESTS).context("no request")?;
        let (group, arn) = name.trim_end_matches(".json").split_once('/').context("no group")?;
        let request: Request = serde_json::from_slice(&bytes)?;
        let certify = |subject| {
            let certificate = authority.certify(&subject, &request.public_key, SystemTime::now());
            certificate.map_err(|why| anyhow!(why))
        };
        let answer = Answer::Signed {
            group: group.parse().map_err(|why| anyhow!("{why}"))?,
            node: request.node.clone(),
            client_certificate: certify(Subject::kubelet_client(&request.node))?,
            serving_certificate: certify(Subject::kubelet_server(&request.node, &request.addresses))?,
        };
        cloud.store(&answer_key(arn), serde_json::to_vec(&answer)?);
    }
    Ok(())
}
