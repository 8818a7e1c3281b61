//! The value types of `cluster.toml`. In an error, advice follows the last semicolon.

use agent_ports::checked_string;
use agent_ports::names::{DnsName, is_word};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::time::Duration;

pub(super) fn require(valid: bool, text: &str, complaint: &str) -> Result<String, String> {
    if valid {
        Ok(text.into())
    } else {
        Err(format!("{text:?} is not {complaint}"))
    }
}

checked_string!(LabelKey, |text| {
    let (prefix, name) = text
        .rsplit_once('/')
        .map_or((None, text), |(prefix, name)| (Some(prefix), name));
    let exact_domain = |prefix: &str| prefix.parse::<DnsName>().is_ok_and(|domain| *domain == *prefix);
    let valid = is_word(name, "-_.", 63) && prefix.is_none_or(exact_domain);
    require(
        valid,
        text,
        "a valid key; write name or lower-case.domain/name, with at most 63 letters, digits, -, _ or .",
    )
});

checked_string!(LabelValue, |text| {
    require(
        text.is_empty() || is_word(text, "-_.", 63),
        text,
        "a label value; use at most 63 letters, digits, -, _ or .",
    )
});

checked_string!(Module, |text| require(
    is_word(text, "-_", 56),
    text,
    "a module name; write it like \"ip_vs\""
));

checked_string!(SysctlKey, |text| {
    let valid = text.contains('.') && text.split('.').all(|part| is_word(part, "-_", 64));
    require(valid, text, "a sysctl; write it in quotes, like \"vm.max_map_count\"")
});

checked_string!(FlagName, |text| {
    let name = text.trim_start_matches('-');
    require(
        is_word(name, "-", 64) && !name.contains(char::is_uppercase),
        name,
        "a flag; write it like \"image-credential-provider-config\"",
    )
});

checked_string!(Image, |text| {
    require(
        is_word(text, "-_./:@", 512),
        text,
        "an image; write it like \"registry.k8s.io/pause:3.10.1\"",
    )
});

checked_string!(AbsolutePath, |text| {
    let valid = text.starts_with('/') && !text.contains(char::is_control);
    require(valid, text, "an absolute path; begin it with /").map(|path| path.trim_end_matches('/').into())
});

checked_string!(
    /// `https://host[:port]`, with no final slash.
    ApiEndpoint,
    |text| {
        let url = url::Url::parse(text).ok().filter(|url| url.scheme() == "https" && url.path() == "/");
        let bare = |url: &url::Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
        let Some(url) = url.filter(bare) else {
            return Err("this is not an API endpoint; write it like \"https://api.example.com:6443\"".into());
        };
        let host = match url.domain() {
            Some(domain) => domain.parse::<DnsName>()?.to_string(),
            None => url.host_str().unwrap_or_default().into(),
        };
        Ok(format!("https://{host}{}", url.port().map(|port| format!(":{port}")).unwrap_or_default()))
    }
);

checked_string!(
    /// A name or an address for a certificate.
    HostName,
    |text| match (text.parse::<std::net::IpAddr>(), text.strip_prefix("*.")) {
        (Ok(address), _) => Ok(address.to_string()),
        (Err(_), Some(domain)) => Ok(format!("*.{}", domain.parse::<DnsName>()?)),
        (Err(_), None) => Ok(text.parse::<DnsName>()?.to_string()),
    }
);

checked_string!(
    /// A key's ARN. An id or an alias would not do in a policy, nor from another region.
    KmsKey,
    |text| {
        let valid = text.starts_with("arn:") && text.contains(":kms:") && text.contains(":key/");
        let complaint = "a KMS key's ARN; write it like \"arn:aws:kms:REGION:ACCOUNT:key/ID\"";
        require(valid && is_word(text, "-:/", 256), text, complaint)
    }
);

impl ApiEndpoint {
    /// The name or address, and the port.
    pub fn host_and_port(&self) -> (&str, u16) {
        let authority = self.trim_start_matches("https://");
        let split = authority
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = split.unwrap_or((authority, 443));
        (host.trim_matches(['[', ']']), port)
    }

    pub fn on_loopback(port: u16) -> Self {
        Self(format!("https://127.0.0.1:{port}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Period(pub Duration);

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let usable = Duration::from_secs(30)..=Duration::from_secs(30 * 86_400);
        let period = humantime::parse_duration(&text.trim().to_lowercase())
            .ok()
            .filter(|period| usable.contains(period));
        period.map(Self).ok_or(format!(
            "{text:?} is not a period from 30s to 30d; write it like \"15m\" or \"1h\""
        ))
    }
}

/// The value of a sysctl or a flag: a string, number or boolean, on one line.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Setting(pub String);

/// So that a table of flags can be asked for one by its name.
impl std::borrow::Borrow<str> for FlagName {
    fn borrow(&self) -> &str {
        self
    }
}

impl TryFrom<toml::Value> for Setting {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        // systemd drops a line that has one of Unicode's noncharacters.
        let is_no_text =
            |c: char| c.is_control() || matches!(c, '\u{fdd0}'..='\u{fdef}') || c as u32 & 0xfffe == 0xfffe;
        match value {
            toml::Value::String(text) if !text.contains(is_no_text) => Ok(Self(text)),
            toml::Value::Integer(_) | toml::Value::Boolean(_) => Ok(Self(value.to_string())),
            toml::Value::Float(_) => Err("this number has a point; put it in quotes".into()),
            toml::Value::Table(_) => Err("this is a table, not a value; put a key that has dots in quotes".into()),
            _ => Err("this value cannot be used; write one line of text, a whole number, true or false".into()),
        }
    }
}

/// The value of a control-plane flag. A list repeats the flag.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct FlagValues(pub Vec<String>);

impl TryFrom<toml::Value> for FlagValues {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let values = match value {
            toml::Value::Array(values) if values.is_empty() => return Err("the list is empty; remove the flag".into()),
            toml::Value::Array(values) => values,
            single => vec![single],
        };
        let texts = values.into_iter().map(|value| Ok(Setting::try_from(value)?.0));
        texts.collect::<Result<_, String>>().map(Self)
    }
}

/// One network, or one of each IP family with a comma between them, as kubeadm takes them.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Cidrs {
    pub primary: IpNet,
    pub secondary: Option<IpNet>,
}

impl Cidrs {
    pub fn iter(&self) -> impl Iterator<Item = IpNet> {
        std::iter::once(self.primary).chain(self.secondary)
    }
}

impl TryFrom<String> for Cidrs {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let one = |text: &str| match text.trim().parse::<IpNet>() {
            Ok(net) if net == net.trunc() => Ok(net),
            Ok(net) => Err(format!("{net} has host bits set; did you mean \"{}\"?", net.trunc())),
            Err(_) => Err(format!("{text:?} is not a CIDR; write it like \"100.64.0.0/13\"")),
        };
        match *text.split(',').map(one).collect::<Result<Vec<_>, _>>()? {
            [primary] => Ok(Self {
                primary,
                secondary: None,
            }),
            [primary, other] if primary.addr().is_ipv4() != other.addr().is_ipv4() => Ok(Self {
                primary,
                secondary: Some(other),
            }),
            _ => Err(format!(
                "{text:?} has too many networks; give at most one of each IP family"
            )),
        }
    }
}

/// `key[=value]:Effect`. It serialises as the API's `Taint`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Taint {
    pub key: LabelKey,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<LabelValue>,
    pub effect: String,
}

impl TryFrom<String> for Taint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];
        let (pair, effect) = text.trim().rsplit_once(':').unwrap_or_default();
        let Some(effect) = EFFECTS
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(effect.trim()))
        else {
            return Err(format!(
                "{text:?} is not a taint; write key=value:Effect, with one of {}",
                EFFECTS.join(", ")
            ));
        };
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let value = (!value.is_empty()).then(|| value.parse()).transpose()?;
        Ok(Self {
            key: key.parse()?,
            value,
            effect: effect.into(),
        })
    }
}

/// A CNI network configuration list.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Conflist {
    pub json: Value,
    pub version: String,
    /// Every program that it runs, IPAM plugins included.
    pub plugins: Vec<String>,
}

impl Conflist {
    pub fn new(json: Value) -> Result<Self, String> {
        let needs = |what: &str| format!("this is not a CNI conflist; it needs {what}");
        let version = json["cniVersion"]
            .as_str()
            .ok_or_else(|| needs("a \"cniVersion\""))?
            .into();
        json["name"].as_str().ok_or_else(|| needs("a \"name\""))?;
        let list = json["plugins"].as_array().filter(|list| !list.is_empty());
        let mut plugins = Vec::new();
        for plugin in list.ok_or_else(|| needs("a list of \"plugins\""))? {
            let kind = plugin["type"]
                .as_str()
                .ok_or_else(|| needs("a \"type\" in each plugin"))?;
            plugins.extend(
                [Some(kind), plugin["ipam"]["type"].as_str()]
                    .into_iter()
                    .flatten()
                    .map(String::from),
            );
        }
        match plugins.iter().find(|plugin| !is_word(plugin, "-_.", 128)) {
            Some(plugin) => Err(format!(
                "{plugin:?} is not a plugin's name; give the file's name with no directory"
            )),
            None => Ok(Self { json, version, plugins }),
        }
    }
}

impl TryFrom<String> for Conflist {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let advice = "count lines from the opening quotes";
        Self::new(serde_json::from_str(&text).map_err(|error| format!("this is not JSON: {error}; {advice}"))?)
    }
}

agent_ports::written_as_text!(Cidrs, Conflist, Period, Taint);

impl schemars::JsonSchema for FlagValues {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "FlagValues".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let items = Setting::json_schema(generator);
        schemars::json_schema!({ "type": ["string", "integer", "boolean", "array"], "items": items })
    }
}

impl schemars::JsonSchema for Setting {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Setting".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": ["string", "integer", "boolean"] })
    }
}
