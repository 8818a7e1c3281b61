//! Injected faults, and the log of calls.

pub mod fate;

use crate::cloud::ApiError;
use agent_ports::fault::Step;
use fate::{Death, Fate};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;
use tokio::time::Instant;

/// Longer than the engine waits for a look.
const LONGEST_STALL: Duration = Duration::from_secs(150);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The call fails and has no effect.
    Refuse(ApiError),
    /// The packets are dropped at this step.
    Drop(Step),
    /// The call takes effect and its reply is lost.
    LoseReply,
    /// The call never returns, with or without taking effect.
    Freeze { after_effect: bool },
    /// The call is slow. After its effect, that makes the answer stale.
    Stall { after_effect: bool, time: Duration },
    /// The agent's process ends here.
    Crash { after_effect: bool },
}

#[derive(Clone, Debug)]
pub struct Rule {
    caller: Option<String>,
    action: String,
    target: String,
    effect: Effect,
    skip: usize,
    times: usize,
}

impl Rule {
    /// Hits the next call only, instead of all.
    pub fn once(&mut self) -> &mut Self {
        self.times(1)
    }

    pub fn times(&mut self, calls: usize) -> &mut Self {
        self.times = calls;
        self
    }

    pub fn after(&mut self, calls: usize) -> &mut Self {
        self.skip = calls;
        self
    }

    pub fn by(&mut self, caller: &str) -> &mut Self {
        self.caller = Some(caller.into());
        self
    }

    pub fn on(&mut self, target: &str) -> &mut Self {
        self.target = target.into();
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub caller: String,
    /// An IAM action such as `ec2:AttachVolume`, or a local one such as `files:Write`.
    pub action: String,
    pub target: String,
    /// Since the first call.
    pub at: Duration,
    pub fault: Option<Effect>,
}

impl Call {
    pub fn is_aws(&self) -> bool {
        is_aws(&self.action)
    }

    /// A node's report on itself changes nothing.
    pub fn is_change(&self) -> bool {
        is_change(&self.action) && !self.is_report()
    }

    pub fn is_read(&self) -> bool {
        !is_change(&self.action)
    }

    pub fn is_report(&self) -> bool {
        self.action == "s3:PutObject" && self.target.contains("/status/")
    }
}

fn is_aws(action: &str) -> bool {
    ["ec2:", "s3:", "route53:", "autoscaling:"]
        .iter()
        .any(|service| action.starts_with(service))
}

/// Anything that is not known to be a read counts as a change.
fn is_change(action: &str) -> bool {
    let verb = action.split_once(':').map_or("", |(_, verb)| verb);
    !["Get", "List", "Describe", "Head"]
        .iter()
        .any(|read| verb.starts_with(read))
}

#[derive(Default)]
pub struct Faults {
    rules: Vec<Rule>,
    pub fate: Fate,
    pub calls: Vec<Call>,
    /// Reads that go well are left out of `calls`, unless they are of AWS. Long runs could not hold them.
    pub is_terse: bool,
    /// Most local reads take no time, which makes a run much cheaper.
    pub is_long: bool,
    pub total: usize,
    /// How many calls a rule has hit.
    pub hits: usize,
    /// The chance that any other call goes wrong in some way.
    pub noise: Option<(fastrand::Rng, f64)>,
    started: Option<Instant>,
}

impl Faults {
    /// Hits every call whose action begins with `action`.
    pub fn inject(&mut self, action: &str, effect: Effect) -> &mut Rule {
        self.rules.push(Rule {
            caller: None,
            action: action.into(),
            target: String::new(),
            effect,
            skip: 0,
            times: usize::MAX,
        });
        self.rules.last_mut().unwrap()
    }

    pub fn refuse(&mut self, action: &str, status: u16, code: &str, message: &str) -> &mut Rule {
        self.inject(action, Effect::Refuse(ApiError::new(status, code, message)))
    }

    /// S3 says that an object is not there, whether it is or not. It may do so for 15 minutes after versioning is first
    /// turned on: <https://docs.aws.amazon.com/AmazonS3/latest/API/API_PutBucketVersioning.html>.
    pub fn hide_objects(&mut self) -> &mut Rule {
        self.refuse("s3:GetObject", 404, "NoSuchKey", "The specified key does not exist.")
    }

    pub fn clear(&mut self) {
        self.rules.clear();
        self.noise = None;
    }

    /// Logs a call, and says what is to happen to it.
    pub fn admit(&mut self, caller: &str, action: &str, target: &str) -> Option<Effect> {
        let fault = self
            .by_fate(caller, action, target)
            .or_else(|| self.by_rule(caller, action, target))
            .or_else(|| self.by_chance(action));
        self.hits += usize::from(fault.is_some());
        self.total += 1;
        if !self.is_terse || fault.is_some() || is_change(action) || is_aws(action) {
            self.log(caller, action, target, fault.clone());
        }
        fault
    }

    /// Whether other work gets its turn before a local call. In a long run, that is before every change and some reads.
    pub fn takes_time(&self, action: &str) -> bool {
        !self.is_long || self.total.is_multiple_of(5) || is_change(action)
    }

    /// Puts something that happens to an instance into the log.
    pub fn note(&mut self, instance: &str, event: &str) {
        self.log(instance, "***", event, None);
    }

    fn log(&mut self, caller: &str, action: &str, target: &str, fault: Option<Effect>) {
        let call = self.call_now(caller, action, target);
        self.calls.push(Call { fault, ..call });
    }

    fn call_now(&mut self, caller: &str, action: &str, target: &str) -> Call {
        Call {
            caller: caller.into(),
            action: action.into(),
            target: target.into(),
            at: self.started.get_or_insert_with(Instant::now).elapsed(),
            fault: None,
        }
    }

    /// The last changes, faults and events, a line each.
    pub fn trace(&self, lines: usize) -> String {
        let telling: Vec<_> = self
            .calls
            .iter()
            .filter(|call| call.is_change() || call.fault.is_some())
            .collect();
        let line = |Call {
                        caller,
                        action,
                        target,
                        at,
                        fault,
                    }: &Call| {
            let fault = fault
                .as_ref()
                .map(|fault| format!("  <- {fault:?}"))
                .unwrap_or_default();
            format!("{:9.3}s {caller} {action} {target}{fault}\n", at.as_secs_f64())
        };
        telling[telling.len().saturating_sub(lines)..]
            .iter()
            .map(|call| line(call))
            .collect()
    }

    /// The same for two runs only if they made the same calls at the same times.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.calls
            .iter()
            .for_each(|call| (&call.caller, &call.action, &call.target, call.at).hash(&mut hasher));
        hasher.finish()
    }

    /// A pass makes dozens of local reads, and few would ever end if those failed as often as the rest.
    fn by_chance(&mut self, action: &str) -> Option<Effect> {
        let (random, chance) = self.noise.as_mut()?;
        let roll = random.f64();
        let is_rare = || !is_change(action) && !is_aws(action) && action != "disks:GetProbe";
        (roll < *chance && (roll < *chance / 16.0 || !is_rare())).then(|| match random.u8(..12) {
            0..2 => Effect::Refuse(ApiError::new(500, "InternalError", "by chance")),
            2..4 => Effect::Refuse(ApiError::new(503, "RequestLimitExceeded", "by chance")),
            4..6 => Effect::Drop(Step::Reply),
            6..9 => Effect::LoseReply,
            9..11 => Effect::Stall {
                after_effect: random.bool(),
                time: LONGEST_STALL.mul_f64(random.f64().powi(3)),
            },
            _ => Effect::Crash {
                after_effect: random.bool(),
            },
        })
    }

    fn by_fate(&mut self, caller: &str, action: &str, target: &str) -> Option<Effect> {
        if !self.fate.is_open() {
            return None;
        }
        let call = self.call_now(caller, action, target);
        self.fate.at(call).map(Death::effect)
    }

    fn by_rule(&mut self, caller: &str, action: &str, target: &str) -> Option<Effect> {
        let rule = self
            .rules
            .iter_mut()
            .filter(|it| it.caller.as_ref().is_none_or(|only| only == caller))
            .find(|it| it.times > 0 && action.starts_with(&it.action) && target.contains(&it.target))?;
        if rule.skip > 0 {
            rule.skip -= 1;
            return None;
        }
        rule.times -= 1;
        Some(rule.effect.clone())
    }

    pub fn count(&self, action: &str) -> usize {
        self.calls.iter().filter(|call| call.action.starts_with(action)).count()
    }

    pub fn changes(&self) -> Vec<&Call> {
        self.calls.iter().filter(|call| call.is_change()).collect()
    }
}
