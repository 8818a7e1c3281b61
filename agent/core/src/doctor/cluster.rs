//! The API server, certificates, versions, the Node and its network pod.

use super::kubelet::Setup;
use super::{Check, Checked, Doctor, NotFine, fail_on, needs};
use agent_clients::kubeconfig::Kubeconfig;
use agent_clients::{kube, programs};
use agent_model::finding::{Code, Finding};
use agent_model::pki::Certificate;
use agent_model::status;
use agent_phases::node::join;
use agent_ports::{ApiAccess, Credential, Ports, Request, paths};

pub(super) async fn checks(doctor: Doctor<'_>, setup: &Checked<Setup>) -> Vec<Check> {
    let ports = doctor.ports;
    let kubeconfig = doctor
        .in_time(async { kubeconfig(ports, needs(setup, "kubelet config")?).await })
        .await;
    let usable = || needs(&kubeconfig, "kubeconfig");
    let certificates = usable().and_then(|kubeconfig| certificates(ports, kubeconfig));
    let api = doctor.in_time(async { reach(ports, usable()?).await }).await;
    let access = doctor.in_time(async {
        needs(&api, "api server").and(needs(&certificates, "certificates"))?;
        Ok(usable()?.access(usable()?.credential(ports).await?))
    });
    let access = access.await;
    let (skew, node) = tokio::join!(
        doctor.check("version skew", async { skew(ports, &access.clone()?).await }),
        doctor.check("node", async {
            node(ports, needs(setup, "kubelet config")?, usable()?, &access.clone()?).await
        }),
    );
    let found = Check::of("kubeconfig", &kubeconfig, |kubeconfig| kubeconfig.path.clone());
    vec![
        found,
        Check::new("api server", api),
        Check::new("certificates", certificates),
        skew,
        node,
    ]
}

/// kubelet's own if it has its credentials, and otherwise the one with which it asks for them.
async fn kubeconfig(ports: &Ports, setup: &Setup) -> Checked<Kubeconfig> {
    let path = setup
        .kubeconfig_path
        .as_ref()
        .ok_or(NotFine::Skipped("kubelet runs standalone"))?;
    let own = Kubeconfig::read(ports, path).await?;
    let has_certificate = own.as_ref().is_some_and(|own| own.certificate.is_some());
    let bootstrap = if has_certificate {
        None
    } else {
        Kubeconfig::read(ports, paths::BOOTSTRAP_KUBECONFIG).await?
    };
    let missing = || {
        Finding::new(
            Code::CredentialRejected,
            format!("kubelet has no credentials: {path} does not exist"),
        )
    };
    Ok(bootstrap
        .or(own)
        .ok_or_else(|| missing().fixed_by("Join the node again, with a new token."))?)
}

/// Without credentials, so that a fault in those is not taken for one in the network.
async fn reach(ports: &Ports, kubeconfig: &Kubeconfig) -> Checked {
    let server = &kubeconfig.server;
    let reply = ports
        .network
        .api(&kubeconfig.access(Credential::Anonymous), "/version", Request::Get)
        .await;
    match reply.map_err(|fault| kube::unreachable(server, &fault))?.status {
        200 | 401 | 403 => Ok(format!("{server} answers, with a trusted certificate")),
        status => Err(kube::out_of_service(server, format!("{server} answers with status {status}")).into()),
    }
}

fn certificates(ports: &Ports, kubeconfig: &Kubeconfig) -> Checked {
    let client = kubeconfig
        .certificate
        .as_ref()
        .map(|pem| ("kubelet's client certificate", pem.expose()));
    let mut ends = Vec::new();
    for (name, pem) in [("the cluster's CA", kubeconfig.ca.as_str())].into_iter().chain(client) {
        let unreadable = || {
            Finding::new(Code::ApiUntrusted, format!("{name} is missing or damaged")).with("named in", &kubeconfig.path)
        };
        let Certificate {
            common_name,
            not_before,
            not_after,
        } = Certificate::parse(pem).ok_or_else(unreadable)?;
        let from = status::timestamp(not_before);
        let until = status::timestamp(not_after);
        let now = ports.host.now();
        let finding = if not_after <= now {
            Finding::new(Code::CertificateExpired, format!("{name} expired at {until}"))
        } else if not_before > now {
            Finding::new(Code::ClockWrong, format!("{name} is not valid until {from}"))
        } else {
            ends.push(format!("{name} lasts until {until}"));
            continue;
        };
        return Err(finding
            .with("subject", common_name)
            .with("named in", &kubeconfig.path)
            .with("now", status::timestamp(now))
            .into());
    }
    Ok(ends.join("; "))
}

async fn skew(ports: &Ports, access: &ApiAccess) -> Checked {
    let kubelet = programs::version_of(ports, "kubelet").await?;
    // A refusal of the credentials is the next check's to report.
    let server = kube::version(ports, access)
        .await
        .map_err(|finding| NotFine::Unknown(finding.to_string()))?;
    let server = server.ok_or(NotFine::Unknown("the API server does not tell its version".into()))?;
    fail_on(kube::skew(kubelet, server))?;
    Ok(format!("kubelet {kubelet}, API server {server}"))
}

async fn node(ports: &Ports, setup: &Setup, kubeconfig: &Kubeconfig, access: &ApiAccess) -> Checked {
    if kubeconfig.path == paths::BOOTSTRAP_KUBECONFIG {
        kube::try_token(ports, access).await?;
        return Err(Finding::new(Code::CertificateNotIssued, "kubelet has not been given its certificate").into());
    }
    let name = node_name(ports, setup, kubeconfig).await?;
    let seen = join::Seen::read(ports, access, &name, true)
        .await
        .map_err(|finding| match finding.code() {
            // This token is no join token, but kubelet's own, as on EKS.
            Code::TokenRejected => Finding::new(Code::CredentialRejected, "the API server rejects kubelet's token")
                .fixed_by("On EKS, give the node's role an access entry, or map it in the aws-auth ConfigMap."),
            _ => finding,
        })?;
    fail_on(seen.trouble())?;
    Ok(format!("{name} is Ready"))
}

async fn node_name(ports: &Ports, setup: &Setup, kubeconfig: &Kubeconfig) -> Checked<String> {
    let pem = kubeconfig.certificate.as_ref();
    let certificate = pem.and_then(|pem| Certificate::parse(pem.expose()));
    let by_certificate =
        certificate.and_then(|certificate| certificate.common_name.strip_prefix("system:node:").map(String::from));
    let hostname = ports.host.sysctl("kernel.hostname").await?;
    let by_hostname = hostname.map(|name| name.trim().to_lowercase());
    let name = setup.node_name.clone().or(by_certificate).or(by_hostname);
    name.ok_or(NotFine::Unknown("the node's name is not known".into()))
}
