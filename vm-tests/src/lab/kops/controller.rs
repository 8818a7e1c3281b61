//! kops-controller's `/bootstrap`, with each check that the real one makes.

use super::{KOPS_CLUSTER, NODES, Sample};
use crate::cloud::aws::{SharedCloud, sts};
use crate::harness::addresses::GATEWAY;
use crate::harness::place::KUBECONFIG;
use crate::harness::process::{Run, command};
use crate::lab::Lab;
use agent_model::pki::{Authority, Subject, Usage};
use agent_sim::cloud::Ec2Instance;
use anyhow::{Context, Result, bail, ensure};
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use rcgen::{CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

/// Files of the run: the nodes' role is accepted while the first exists, and the second has a line for each answer.
pub const KNOWN_ROLE: &str = "kops-role";
pub const LOG: &str = "kops-controller.log";

struct Controller {
    cloud: SharedCloud,
    ca: Authority,
    keypair_id: Value,
    directory: PathBuf,
    kubectl: PathBuf,
}

pub fn start(lab: &Lab, ca: Authority) -> Result<()> {
    let name = format!("kops-controller.internal.{KOPS_CLUSTER}");
    let identity = Subject::new("kops-controller", None, Usage::Server(vec![name]));
    let identity = ca
        .issue(&identity, None, SystemTime::now())
        .map_err(anyhow::Error::msg)?;
    let controller = Arc::new(Controller {
        cloud: lab.cloud.clone(),
        ca,
        keypair_id: Sample::read(NODES)?.config["KeypairIDs"]["kubernetes-ca"].take(),
        directory: lab.place.directory.clone(),
        kubectl: lab.place.cache.kubernetes("kubectl"),
    });
    let bootstrap = async move |headers: HeaderMap, body: Bytes| {
        let authorization = headers
            .get("authorization")
            .and_then(|it| it.to_str().ok())
            .unwrap_or_default();
        let answer = controller.answer(authorization, &body);
        let line = answer
            .as_ref()
            .map_or_else(|(status, why)| format!("{status} {why:#}"), |_| "200".into());
        let log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(controller.directory.join(LOG));
        log.and_then(|mut log| writeln!(log, "{line}")).ok();
        answer.map_err(|(status, why)| match status {
            StatusCode::FORBIDDEN => (status, "failed to verify token".into()),
            _ => (status, why.to_string()),
        })
    };
    let routes = axum::Router::new().route("/bootstrap", axum::routing::post(bootstrap));
    lab.servers
        .block_on(crate::harness::tls::serve((GATEWAY, 3988), &identity, routes))
}

impl Controller {
    fn answer(&self, authorization: &str, body: &[u8]) -> Result<String, (StatusCode, anyhow::Error)> {
        let instance = self
            .verify(authorization, body)
            .map_err(|why| (StatusCode::FORBIDDEN, why))?;
        if self.is_ready(&instance.id) {
            return Err((StatusCode::CONFLICT, anyhow::anyhow!("node already registered")));
        }
        self.serve(&instance, body)
            .map_err(|why| (StatusCode::BAD_REQUEST, why))
    }

    fn verify(&self, authorization: &str, body: &[u8]) -> Result<Ec2Instance> {
        let headers = agent_sim::kops::signed_headers(authorization, body).context("it is not for this body")?;
        let exactly = |name: &str| {
            headers
                .get(name)
                .map(|[value]| &**value)
                .with_context(|| format!("no {name}"))
        };
        let parts = exactly("Authorization")?
            .strip_prefix(&format!("{} ", sts::ALGORITHM))
            .context("no algorithm")?;
        let parts: Option<BTreeMap<_, _>> = parts.split(", ").map(|part| part.split_once('=')).collect();
        let parts = parts.context("the authorization is malformed")?;
        let part = |name: &str| parts.get(name).copied().with_context(|| format!("no {name}"));
        ensure!(
            part("SignedHeaders")?.split(';').any(|it| it == "x-kops-request-sha"),
            "the hash is not signed"
        );
        ensure!(
            exactly("Content-Type")?.starts_with("application/x-www-form-urlencoded"),
            "STS would see no action"
        );
        ensure!(exactly("Content-Length")? == "43", "incorrect content-length");
        let call = sts::Call {
            method: "POST",
            query: "",
            body: "Action=GetCallerIdentity&Version=2011-06-15",
            header: &|name| {
                headers
                    .iter()
                    .find(|it| it.0.eq_ignore_ascii_case(name))
                    .map(|(_, [it])| it.clone())
            },
            signed_headers: part("SignedHeaders")?,
            credential: part("Credential")?,
            date: exactly("X-Amz-Date")?,
            session_token: exactly("X-Amz-Security-Token")?,
            signature: part("Signature")?,
        };
        let instance = call.caller(&self.cloud, SystemTime::now())?;
        ensure!(
            self.directory.join(KNOWN_ROLE).exists(),
            "the role is not that of any instance group"
        );
        Ok(instance)
    }

    fn is_ready(&self, node: &str) -> bool {
        let path = r#"{.status.conditions[?(@.type=="Ready")].status}"#;
        let words = format!("--kubeconfig {KUBECONFIG} --cache-dir kubectl get node {node} -o jsonpath={path}");
        command(&self.kubectl, &words)
            .current_dir(&self.directory)
            .text()
            .is_ok_and(|status| status == "True")
    }

    fn serve(&self, instance: &Ec2Instance, body: &[u8]) -> Result<String> {
        let request: Value = serde_json::from_slice(body)?;
        ensure!(
            request["apiVersion"] == "bootstrap.kops.k8s.io/v1alpha1",
            "unexpected APIVersion"
        );
        let mut answer = json!({ "Certs": {} });
        if request["includeNodeConfig"] == true {
            let config = self
                .cloud
                .lock()
                .objects
                .get(&NODES.config_path())
                .cloned()
                .context("no config")?;
            answer["nodeConfig"] = json!({ "nodeupConfig": String::from_utf8(config)? });
        }
        for (name, key) in request["certs"].as_object().into_iter().flatten() {
            ensure!(
                request["keypairIDs"]["kubernetes-ca"] == self.keypair_id,
                "the keypair ID is not the server's"
            );
            answer["Certs"][name] = self.issue(name, key.as_str().unwrap_or_default(), instance)?.into();
        }
        Ok(answer.to_string())
    }

    fn issue(&self, name: &str, key: &str, instance: &Ec2Instance) -> Result<String> {
        use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
        // The label is that of PKCS #1, and the contents are PKIX.
        ensure!(key.starts_with("-----BEGIN RSA PUBLIC KEY-----"), "unexpected key type");
        let key = rcgen::SubjectPublicKeyInfo::from_pem(&key.replace("RSA PUBLIC", "PUBLIC"))?;
        let (common_name, hosts, usage) = match name {
            "kubelet" => (format!("system:node:{}", instance.id), vec![], ClientAuth),
            "kubelet-server" => (
                instance.id.clone(),
                vec![instance.id.clone(), instance.ipv4.to_string()],
                ServerAuth,
            ),
            "kube-proxy" => ("system:kube-proxy".into(), vec![], ClientAuth),
            _ => bail!("key name not enabled"),
        };
        let mut parameters = CertificateParams::new(hosts)?;
        (parameters.distinguished_name, parameters.extended_key_usages) = (DistinguishedName::new(), vec![usage]);
        parameters.distinguished_name.push(DnType::CommonName, common_name);
        if name == "kubelet" {
            parameters
                .distinguished_name
                .push(DnType::OrganizationName, "system:nodes");
        }
        let issuer = Issuer::from_ca_cert_pem(&self.ca.certificates, KeyPair::from_pem(self.ca.key.expose())?)?;
        Ok(parameters.signed_by(&key, &issuer)?.pem())
    }
}
