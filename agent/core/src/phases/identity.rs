//! Which instance this is, and which store and group it belongs to. A disk that was another node's is made new first.

use crate::boot::{Boot, UserData};
use crate::config::Problem;
use crate::engine::{Board, Next, Pace, Phase, PhaseId};
use crate::fault::Fault;
use crate::finding::{Code, Finding};
use crate::names::{InstanceId, Label};
use crate::node::Instance;
use crate::paths;
use crate::ports::{Entry, Ports, Resources};
use crate::undo::{self, Step};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;
use tokio::time::Instant;

const NODEADM: &str = "/usr/bin/nodeadm";
const NODE_CONFIGS: &str = "/etc/eks/nodeadm.d";
/// An Elastic IP can come or go at any time.
const PUBLIC_ADDRESS_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub instance: Instance,
    pub boot: Boot,
    pub resources: Resources,
}

pub struct IdentityPhase {
    boot_config: String,
    board: Board,
    // The metadata service is throttled, and little of this changes while the instance runs.
    instance: Option<(Instance, Instant)>,
    /// With its length.
    user_data: Option<(usize, Result<UserData, Problem>)>,
    is_own_disk: bool,
}

impl IdentityPhase {
    pub fn new(boot_config: &str, board: &Board) -> Self {
        Self {
            boot_config: boot_config.into(),
            board: board.clone(),
            instance: None,
            user_data: None,
            is_own_disk: false,
        }
    }

    /// The file comes first, so that an operator can correct the user data without a new instance.
    async fn boot_config(&mut self, ports: &Ports) -> Result<Boot, Finding> {
        let invalid = |problem| Finding::new(Code::BootConfigInvalid, problem);
        let hand_over = ports.files.read(paths::HAND_OVER).await?;
        let files =
            [(&*self.boot_config, ports.files.read(&self.boot_config).await?), (paths::HAND_OVER, hand_over.clone())];
        // cloud-init syncs neither of them, so a power cut can leave them empty.
        if let Some((path, file)) =
            files.into_iter().find_map(|(path, file)| Some((path, file.filter(|it| !it.is_blank())?)))
        {
            return Boot::parse(path, &file.bytes).map_err(invalid);
        }
        let (length, user_data) = match &self.user_data {
            Some(known) => known,
            None => {
                let bytes = ports.metadata.get("user-data").await.map_err(unreachable)?.unwrap_or_default();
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
                idle("the user data is kOps', and nodeup's unit has not handed over to the agent").fixed_by(fix)
            );
        } else if ports.downloads.entry(NODEADM).await? != Entry::Absent {
            return Err(idle("this image has nodeadm, and the agent leaves the node to it")
                .fixed_by(format!("Remove {NODEADM} and its units from the image.")));
        } else if let Some(eks) = user_data.eks(node_config_files(ports).await?).map_err(invalid)? {
            return Ok(eks);
        }
        let held = if *length == 0 { "none".into() } else { format!("{length} bytes, with no boot config") };
        Err(idle("nothing says which cluster this instance belongs to")
            .with(&self.boot_config, "does not exist, or is empty")
            .with("user data", held))
    }
}

/// In the order of their names.
async fn node_config_files(ports: &Ports) -> Result<Vec<String>, Finding> {
    let (names, mut texts) = (ports.files.list(NODE_CONFIGS).await?, Vec::new());
    let is_config =
        |name: &&String| [".yaml", ".yml", ".json"].iter().any(|ending| name.to_lowercase().ends_with(ending));
    for path in names.iter().filter(is_config).map(|name| format!("{NODE_CONFIGS}/{name}")) {
        let Some(file) = ports.files.read(&path).await?.filter(|file| !file.is_blank()) else { continue };
        let invalid = |why: String| Finding::new(Code::BootConfigInvalid, format!("{path}: {why}"));
        let found = UserData::read(&file.bytes).map_err(|problem| invalid(problem.message))?.eks;
        texts.extend(Some(found).filter(|it| !it.is_empty()).ok_or_else(|| invalid("it holds no NodeConfig".into()))?);
    }
    Ok(texts)
}

/// The proxy that another tool's config gives its bootstrapper, which must then be the agent's.
async fn proxy_variables(ports: &Ports, boot: &Boot) -> Result<BTreeMap<String, String>, Finding> {
    let mut variables = match boot {
        Boot::Own(_) => BTreeMap::new(),
        Boot::Eks { eks } => eks.environment(),
        Boot::Kops { .. } => {
            let text = ports.files.read("/etc/environment").await?.map(|file| file.text()).unwrap_or_default();
            let pairs = text.lines().filter_map(|line| line.split_once('='));
            pairs.map(|(name, value)| (name.trim().into(), value.trim().trim_matches(['"', '\'']).into())).collect()
        }
    };
    variables.retain(|name, value| {
        ["http_proxy", "https_proxy", "no_proxy"].contains(&&*name.to_lowercase()) && !value.contains('\0')
    });
    Ok(variables)
}

impl Phase for IdentityPhase {
    const ID: PhaseId = PhaseId::Identity;
    const PACE: Pace = Pace::LOCAL;
    type In = ();
    type Seen = (Identity, Vec<Step>);
    type Act = Step;
    type Out = Identity;

    async fn observe(&mut self, ports: &Ports, (): &()) -> Result<Self::Seen, Finding> {
        let (instance, read_at) = match &mut self.instance {
            Some(known) => known,
            unknown => unknown.insert((read_instance(ports).await?, Instant::now())),
        };
        if read_at.elapsed() > PUBLIC_ADDRESS_EVERY {
            instance.public_ipv4 = public_ipv4(ports).await.unwrap_or(instance.public_ipv4);
            *read_at = Instant::now();
        }
        let instance = instance.clone();
        self.board.describe(|node| {
            node.instance_id = Some(instance.id.to_string());
            node.region = Some(instance.region.clone());
            node.zone = Some(instance.zone.clone());
            node.iam_role.clone_from(&instance.role);
        });
        // Only so that status shows it, and sees it end.
        crate::pause::current(ports, &self.board).await.ok();
        let boot = self.boot_config(ports).await?;
        let foreign = if self.is_own_disk { Vec::new() } else { undo::of_a_clone(ports, &instance.id).await? };
        self.is_own_disk = foreign.is_empty();
        self.board.describe(|node| node.group = boot.group().map(String::from));
        self.board.set_proxy(proxy_variables(ports, &boot).await?);
        Ok((Identity { instance, boot, resources: ports.host.resources().await? }, foreign))
    }

    fn decide((): &(), (seen, foreign): &Self::Seen) -> Next<Step, Identity> {
        if !foreign.is_empty() {
            return Next::Do(foreign.clone());
        }
        let group = seen.boot.group().map(|group| format!(", group {group}")).unwrap_or_default();
        Next::Ready(seen.clone(), format!("{} in {}{group}", seen.instance.id, seen.instance.zone))
    }

    async fn apply(&mut self, ports: &Ports, (): &(), step: &Step) -> Result<(), Finding> {
        let Some((instance, _)) = &self.instance else { return Ok(()) };
        step.apply(ports, instance).await
    }

    fn preview((): &(), (identity, _): &Self::Seen) -> Option<Identity> {
        Some(identity.clone())
    }

    fn rest(&self) -> Duration {
        Duration::from_secs(15)
    }
}

pub fn unreachable(fault: Fault) -> Finding {
    Finding::new(Code::MetadataUnreachable, "the instance metadata service does not answer")
        .with("address", &fault.target)
        .with_fault(&fault)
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
        instance_type: Option<crate::config::LabelValue>,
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
        Finding::new(Code::MetadataUnreachable, "the metadata service gives no valid identity document")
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
        ipv4: document.private_ip.and_then(|address| address.parse().ok()).filter(|it: &Ipv4Addr| !it.is_link_local()),
        ipv6: item("meta-data/ipv6").await?.and_then(|address| address.parse().ok()),
        public_ipv4: public_ipv4(ports).await?,
        account: document.account_id.map(|id| id.to_string()),
        vpc,
        role: item("meta-data/iam/security-credentials/").await?.map(|role| crate::text::printable(&role)),
    })
}
