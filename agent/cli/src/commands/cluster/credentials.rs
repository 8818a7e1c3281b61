//! `agent cluster kubeconfig`, `login` and `token`.

use super::laptop::Laptop;
use super::{for_a_person, life, subject_name};
use crate::Options;
use crate::output::{self, Exit};
use crate::streams::print;
use agent_clients::kubeconfig::Kubeconfig;
use agent_clients::store::Store;
use agent_core::admin;
use agent_core::admin::credentials::{self, Renewal};
use agent_core::operations::login::{self, LONGEST_LOGIN};
use agent_model::pki;
use agent_model::values::ApiEndpoint;
use agent_ports::Content;
use agent_ports::Ports;
use anyhow::{Context, Result, bail};
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(clap::Args)]
pub struct Wanted {
    /// How long it lasts. A certificate cannot be revoked
    #[arg(long, default_value = "8h", value_name = "DURATION", value_parser = life)]
    ttl: Duration,
    /// The group whose role bindings give the rights [default: kubeadm:cluster-admins]
    #[arg(long, value_name = "NAME", value_parser = subject_name)]
    group: Option<String>,
    /// Write it to this file, which only you can read
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The API's address [default: `api_endpoint`]
    #[arg(long, value_name = "URL")]
    server: Option<ApiEndpoint>,
}

#[derive(clap::Args)]
pub struct KubeconfigArguments {
    /// The name or e-mail address under which the audit log shows its holder
    #[arg(long, default_value = "admin", value_name = "NAME", value_parser = subject_name)]
    user: String,
    #[command(flatten)]
    wanted: Wanted,
}

pub async fn kubeconfig(
    ports: &Ports,
    store: &Store,
    KubeconfigArguments { user, wanted }: KubeconfigArguments,
) -> Result<Exit> {
    let issued = credentials::admin_kubeconfig(
        ports,
        store,
        &user,
        wanted.group.as_deref(),
        wanted.ttl,
        wanted.server.as_ref(),
    );
    hand_over(ports, &wanted, issued.await.map_err(for_a_person)?.expose()).await
}

pub async fn login(ports: &Ports, store: &Store, wanted: Wanted) -> Result<Exit> {
    if wanted.ttl > LONGEST_LOGIN {
        bail!("a login lasts at most 24h");
    }
    let config = admin::stored_config(ports, store).await.map_err(for_a_person)?;
    let laptop = Laptop::new(ports, &admin::encrypted(store, &config))?;
    let group = wanted.group.as_deref().unwrap_or(credentials::ADMINS);
    let issued = login::login(laptop.operator(), group, wanted.ttl, wanted.server.as_ref());
    hand_over(ports, &wanted, issued.await.map_err(for_a_person)?.expose()).await
}

/// A kubeconfig is JSON already.
async fn hand_over(ports: &Ports, wanted: &Wanted, kubeconfig: &str) -> Result<Exit> {
    match &wanted.out {
        Some(path) => write_kubeconfig(ports, path, kubeconfig).await?,
        None => print!("{kubeconfig}"),
    }
    Ok(Exit::Success)
}

/// It replaces only a file that this command made for this cluster, since any other may hold the keys to other clusters.
async fn write_kubeconfig(ports: &Ports, path: &Path, kubeconfig: &str) -> Result<()> {
    let path = std::path::absolute(path)?.display().to_string();
    let only_cluster = pki::kubeconfig::only_cluster;
    if let Some(present) = ports.files.read(&path).await.map_err(for_a_person)?
        && !present.is_blank()
        && only_cluster(&present.bytes) != only_cluster(kubeconfig.as_bytes())
    {
        bail!("{path} holds another kubeconfig; choose a new file, and list both in KUBECONFIG");
    }
    ports
        .files
        .write(&path, &Content::private(kubeconfig))
        .await
        .map_err(for_a_person)
}

/// As with kubectl, the flag names one file, and the variable may list several.
fn kubeconfig_paths(flag: Option<String>) -> Result<Vec<String>> {
    if let Some(path) = flag {
        return Ok(vec![path]);
    }
    let variable = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let mut paths: Vec<_> = std::env::split_paths(&variable)
        .filter(|path| !path.as_os_str().is_empty())
        .collect();
    if paths.is_empty() {
        let home = std::env::home_dir().context("give an admin's kubeconfig with --kubeconfig")?;
        paths.push(home.join(".kube/config"));
    }
    Ok(paths.iter().map(|path| path.display().to_string()).collect())
}

#[derive(clap::Args)]
pub struct TokenArguments {
    /// An admin's kubeconfig for that cluster [default: the files in KUBECONFIG, or else ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<String>,
    /// How long a token lasts. It is replaced when half of that is over
    #[arg(long, default_value = "2h", value_name = "DURATION", value_parser = life)]
    ttl: Duration,
    /// Go on until interrupted
    #[arg(long)]
    watch: bool,
    /// Replace the token however fresh it is. This needs no right to read Secrets
    #[arg(long, conflicts_with = "watch")]
    renew: bool,
}

pub async fn token(options: &Options, ports: &Ports, store: &Store, asked: TokenArguments) -> Result<Exit> {
    let TokenArguments { ttl, watch, .. } = asked;
    let when = if asked.renew {
        Renewal::Always
    } else {
        Renewal::WhenStale
    };
    let paths = kubeconfig_paths(asked.kubeconfig)?;
    let paths: Vec<&str> = paths.iter().map(String::as_str).collect();
    let refresh = async || {
        let kubeconfig = Kubeconfig::merge(ports, &paths)
            .await
            .map_err(for_a_person)?
            .with_context(|| format!("there is no kubeconfig at {}", paths.join(" or ")))?;
        let admin = kubeconfig.access(kubeconfig.credential(ports).await.map_err(for_a_person)?);
        let mut done = credentials::refresh_token(ports, store, &admin, ttl, when)
            .await
            .map_err(for_a_person)?;
        done.insert(
            0,
            format!("used context {}, at {}", kubeconfig.context, kubeconfig.server),
        );
        output::done(options, &done)
    };
    let first = refresh().await?;
    if !watch {
        return Ok(first);
    }
    loop {
        tokio::time::sleep(ttl / 12).await;
        refresh().await.unwrap_or_else(|error| output::failure(options, &error));
    }
}
