//! Which instance this is, and which store and group it belongs to. A disk that was another node's is made new first.

use super::handle::Handle;
use super::saved_config::SavedConfig;
use agent_clients::metadata::unreachable;
use agent_clients::state;
use agent_engine::Heading;
use agent_engine::{Info, Next, Pace, Phase};
use agent_frontends::boot::{Boot, DropIns, UserData, is_drop_in};
use agent_model::finding::{Code, Finding};
use agent_model::plan::Instance;
use agent_model::problem::Problem;
use agent_phases::undo::{self, Step};
use agent_ports::names::{InstanceId, Label};
use agent_ports::{Entry, Ports, Resources, paths};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;
use tokio::time::Instant;

const NODEADM: &str = "/usr/bin/nodeadm";
/// An Elastic IP can come or go at any time.
const PUBLIC_ADDRESS_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub instance: Instance,
    pub boot: Boot,
    pub resources: Resources,
    pub scripts: Scripts,
}

impl Identity {
    pub fn is_on_eks(&self) -> bool {
        matches!(self.boot, Boot::Eks { .. })
    }

    pub fn awaits_scripts(&self) -> bool {
        self.scripts == Scripts::Awaited
    }
}

/// The parts of an EKS node's user data that are cloud-init's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scripts {
    None,
    /// Until they have run, `boot` may lack their drop-ins.
    Awaited,
    Done,
}

pub struct Seen {
    identity: Identity,
    /// What is left of another node on this disk.
    foreign: Vec<Step>,
    /// Why the boot config cannot be used, where the saved one stands in for it.
    refusal: Option<Finding>,
}

pub struct IdentityPhase {
    boot_config: String,
    handle: Handle,
    // The metadata service is throttled, and little of this changes while the instance runs.
    instance: Option<(Instance, Instant)>,
    /// The length of the user data in bytes, and what it holds.
    user_data: Option<(usize, Result<UserData, Problem>)>,
    is_own_disk: bool,
}

impl IdentityPhase {
    pub fn new(boot_config: &str, handle: &Handle) -> Self {
        Self {
            boot_config: boot_config.into(),
            handle: handle.clone(),
            instance: None,
            user_data: None,
            is_own_disk: false,
        }
    }

    /// The file comes first, so that an operator can correct the user data without a new instance.
    async fn boot_config(&mut self, ports: &Ports) -> Result<Boot, Finding> {
        let invalid = |problem| Finding::new(Code::BootConfigInvalid, problem);
        let hand_over = ports.files.read(paths::HAND_OVER).await?;
        let files = [
            (&*self.boot_config, ports.files.read(&self.boot_config).await?),
            (paths::HAND_OVER, hand_over.clone()),
        ];
        for (path, file) in files {
            // cloud-init syncs neither of them, so a power cut can leave them empty.
            if let Some(file) = file
                && !file.is_blank()
            {
                return Boot::parse(path, &file.bytes).map_err(invalid);
            }
        }
        let (length, user_data) = match &self.user_data {
            Some(known) => known,
            None => {
                let answer = ports.metadata.get("user-data").await.map_err(unreachable)?;
                let bytes = answer.unwrap_or_default();
                self.user_data.insert((bytes.len(), UserData::read(&bytes)))
            }
        };
        let user_data = user_data.as_ref().map_err(|problem| invalid(problem.clone()))?;
        if let Some(own) = user_data.own() {
            return Ok(own);
        }
        // Two bootstrappers must never run.
        let idle = |why: &str| Finding::new(Code::NoBootConfig, why);
        if hand_over.is_some()
            && let Some(kops) = user_data.kops().map_err(invalid)?
        {
            return Ok(kops);
        } else if user_data.is_kops() {
            let fix = "If the agent is to replace nodeup, add the drop-in for kops-configuration.service to the image: see docs/kops.md.";
            return Err(
                idle("the user data is kOps', and nodeup's unit has not handed over to the agent").fixed_by(fix),
            );
        } else if ports.downloads.entry(NODEADM).await? != Entry::Absent {
            return Err(idle("this image has nodeadm, and the agent leaves the node to it")
                .fixed_by(format!("Remove {NODEADM} and its units from the image.")));
        } else if let Some(eks) = user_data.eks(&drop_ins(ports).await?).map_err(invalid)? {
            return Ok(eks);
        }
        let held = if *length == 0 {
            "none".into()
        } else {
            format!("{length} bytes, with no boot config")
        };
        Err(idle("nothing says which cluster this instance belongs to")
            .with(&self.boot_config, "does not exist, or is empty")
            .with("user data", held))
    }

    /// A node that has been ready comes back whatever has become of its boot config, or of the rules for one.
    async fn boot_config_or_saved(
        &mut self,
        ports: &Ports,
        instance: &Instance,
    ) -> Result<(Boot, Option<Finding>), Finding> {
        let refusal = match self.boot_config(ports).await {
            Ok(boot) => return Ok((boot, None)),
            Err(finding) if finding.code() == Code::BootConfigInvalid => finding,
            Err(finding) => return Err(finding),
        };
        let saved = state::load::<SavedConfig>(ports, &instance.id)
            .await?
            .filter(SavedConfig::is_held);
        match saved.map(|saved| saved.boot_in_force()) {
            // A saved kOps config is never used here, because nodeup might be running too.
            None | Some(Boot::Kops { .. }) => Err(refusal),
            Some(boot) => Ok((
                boot,
                Some(refusal.with("meanwhile", "the node uses its last good config")),
            )),
        }
    }

    fn scripts(&self, boot: &Boot, have_run: bool) -> Scripts {
        let has_any = matches!(&self.user_data, Some((_, Ok(user_data))) if user_data.has_parts_for_cloud_init());
        if !has_any || !matches!(boot, Boot::Eks { .. }) {
            Scripts::None
        } else if have_run {
            Scripts::Done
        } else {
            Scripts::Awaited
        }
    }
}

async fn drop_ins(ports: &Ports) -> Result<DropIns, Finding> {
    let mut files = DropIns::new();
    let names = ports.files.list(paths::NODE_CONFIGS).await?;
    for name in names.into_iter().filter(|name| is_drop_in(name)) {
        if let Some(file) = ports.files.read(&format!("{}/{name}", paths::NODE_CONFIGS)).await? {
            files.insert(name, file.bytes);
        }
    }
    Ok(files)
}

async fn variables_in(ports: &Ports, path: &str) -> Result<BTreeMap<String, String>, Finding> {
    let file = ports.files.read(path).await?;
    let text = file.map(|file| file.text()).unwrap_or_default();
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    Ok(pairs
        .map(|(name, value)| (name.trim().into(), value.trim().trim_matches(['"', '\'']).into()))
        .collect())
}

/// The proxy and endpoint variables that another tool's config gives its bootstrapper. The agent must use them too.
async fn inherited_variables(ports: &Ports, boot: &Boot) -> Result<BTreeMap<String, String>, Finding> {
    let is_proxy = |name: &str| ["http_proxy", "https_proxy", "no_proxy"].contains(&&*name.to_lowercase());
    let mut variables = BTreeMap::new();
    match boot {
        Boot::Own(_) => {}
        Boot::Eks { eks } => {
            variables = eks.environment();
            variables.retain(|name, _| is_proxy(name) || name.starts_with("AWS_"));
        }
        Boot::Kops { .. } => {
            variables = variables_in(ports, paths::KOPS_ENVIRONMENT).await?;
            variables.extend(variables_in(ports, "/etc/environment").await?);
            variables.retain(|name, _| is_proxy(name) || agent_ports::S3_VARIABLES.contains(&name.as_str()));
        }
    }
    variables.retain(|name, value| !value.contains('\0') && !name.contains(['\0', '=']));
    Ok(variables)
}

impl Phase for IdentityPhase {
    const INFO: Info = Info::new("identity", Pace::LOCAL);
    type In = ();
    type Seen = Seen;
    type Change = Step;
    type Out = Identity;

    async fn observe(&mut self, ports: &Ports, (): &()) -> Result<Seen, Finding> {
        let (instance, read_at) = match &mut self.instance {
            Some(known) => known,
            unknown => unknown.insert((read_instance(ports).await?, Instant::now())),
        };
        if read_at.elapsed() > PUBLIC_ADDRESS_EVERY {
            instance.public_ipv4 = public_ipv4(ports).await.unwrap_or(instance.public_ipv4);
            *read_at = Instant::now();
        }
        let instance = instance.clone();
        let heading = Heading::of(&self.handle.board);
        heading.describe(|node| {
            node.instance_id = Some(instance.id.to_string());
            node.region = Some(instance.region.clone());
            node.zone = Some(instance.zone.clone());
            node.iam_role.clone_from(&instance.role);
        });
        // Only so that status shows it, and sees it end.
        agent_engine::pause::current(ports, &self.handle.board).await.ok();
        // Before the drop-ins are read, so that none can be written in between.
        let have_run = ports.files.read(paths::SCRIPTS_DONE).await?.is_some();
        let (boot, refusal) = self.boot_config_or_saved(ports, &instance).await?;
        let scripts = self.scripts(&boot, have_run);
        let foreign = if self.is_own_disk {
            Vec::new()
        } else {
            undo::of_a_clone(ports, &instance.id).await?
        };
        self.is_own_disk = foreign.is_empty();
        heading.describe(|node| node.group = boot.group().map(String::from));
        self.handle
            .inherited_variables
            .set(inherited_variables(ports, &boot).await?);
        let identity = Identity {
            instance,
            boot,
            resources: ports.host.resources().await?,
            scripts,
        };
        Ok(Seen {
            identity,
            foreign,
            refusal,
        })
    }

    fn decide((): &(), seen: &Seen) -> Next<Step, Identity> {
        if !seen.foreign.is_empty() {
            return Next::Do(seen.foreign.clone());
        }
        let Identity { instance, boot, .. } = &seen.identity;
        let group = boot.group().map(|group| format!(", group {group}")).unwrap_or_default();
        let detail = format!("{} in {}{group}", instance.id, instance.zone);
        Next::Ready(seen.identity.clone(), detail)
    }

    async fn apply(&mut self, ports: &Ports, (): &(), step: &Step) -> Result<(), Finding> {
        let Some((instance, _)) = &self.instance else {
            return Ok(());
        };
        step.apply(ports, instance).await
    }

    fn notes((): &(), seen: &Seen) -> Vec<Finding> {
        Vec::from_iter(seen.refusal.clone())
    }

    fn preview((): &(), seen: &Seen) -> Option<Identity> {
        Some(seen.identity.clone())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(15)
    }
}

async fn public_ipv4(ports: &Ports) -> Result<Option<Ipv4Addr>, Finding> {
    let bytes = ports.metadata.get("meta-data/public-ipv4").await.map_err(unreachable)?;
    Ok(bytes.and_then(|bytes| String::from_utf8_lossy(&bytes).trim().parse().ok()))
}

/// Needs neither IMDSv1 nor instance tags, which cannot hold Kubernetes' keys.
pub async fn read_instance(ports: &Ports) -> Result<Instance, Finding> {
    /// These end up in kubelet's flags and in URLs, so they are checked like any other input.
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Document {
        instance_id: InstanceId,
        instance_type: Option<agent_model::values::LabelValue>,
        region: Label,
        availability_zone: Label,
        private_ip: Option<String>,
        account_id: Option<Label>,
    }
    let item = async |path: &str| match ports.metadata.get(path).await {
        Ok(bytes) => Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned())),
        Err(fault) => Err(unreachable(fault)),
    };
    let document = item("dynamic/instance-identity/document").await?.unwrap_or_default();
    let document: Document = serde_json::from_str(&document).map_err(|error| {
        Finding::new(
            Code::MetadataUnreachable,
            "the metadata service gives no valid identity document",
        )
        .with("error", error)
    })?;
    let vpc = match item("meta-data/mac").await? {
        Some(mac) => item(&format!("meta-data/network/interfaces/macs/{mac}/vpc-id")).await?,
        None => None,
    };
    Ok(Instance {
        id: document.instance_id,
        instance_type: document.instance_type.map(|kind| kind.to_string()),
        region: document.region.to_string(),
        zone: document.availability_zone.to_string(),
        // An IPv6-only instance may be told of a link-local one, at which nobody can reach it.
        ipv4: document
            .private_ip
            .and_then(|address| address.parse().ok())
            .filter(|address: &Ipv4Addr| !address.is_link_local()),
        ipv6: item("meta-data/ipv6").await?.and_then(|address| address.parse().ok()),
        public_ipv4: public_ipv4(ports).await?,
        account: document.account_id.map(|id| id.to_string()),
        vpc,
        role: item("meta-data/iam/security-credentials/")
            .await?
            .map(|role| agent_model::text::printable(&role)),
    })
}
