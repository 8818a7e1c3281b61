//! IAM: each instance has the policy that `agent iam-policy` prints for its group, and nothing else.

use agent_frontends::native::people::{self, Person};
use agent_frontends::native::{self, ClusterConfig, policy};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

/// A request's condition keys, each with its values.
pub type Context = BTreeMap<String, Vec<String>>;

#[derive(Default)]
pub struct Iam {
    policies: BTreeMap<String, Value>,
    /// Those that another tool made, by group.
    pub given: BTreeMap<String, Value>,
    /// The roles are for joining a control plane that someone else runs.
    pub only_joins: bool,
    /// Actions that are taken out of a group's policy.
    pub withheld: BTreeSet<(String, String)>,
}

impl Iam {
    /// As an operator who regenerates the policies with each config. One that is not valid changes nothing.
    pub fn follow(&mut self, cluster_toml: &[u8]) {
        let Ok(checked) = native::load_on_node("cluster.toml", cluster_toml) else {
            return;
        };
        let mut config: ClusterConfig = checked.config;
        config.cni.routes = Some(config.routes_pods());
        config.control_plane.managed = config.control_plane.managed.or(self.only_joins.then_some(false));
        let store = super::STORE.parse().unwrap();
        let policy = |group| policy::for_group(&config, group, &store, super::REGION);
        self.policies = config
            .groups
            .iter()
            .map(|(name, group)| (name.to_string(), policy((name, group))))
            .collect();
        for (name, person) in [
            ("operator", Person::Operator),
            ("ci", Person::Ci),
            ("reader", Person::Reader),
            ("login", Person::Login("developers".into())),
        ] {
            let policy = people::policy(&config, &person, &store, super::REGION);
            self.policies.insert(format!("{}{name}", super::PERSON), policy);
        }
    }

    pub fn actions(&self, group: &str) -> BTreeSet<String> {
        self.statements(group)
            .flat_map(|statement| texts(&statement["Action"]))
            .map(String::from)
            .collect()
    }

    /// An instance whose group the config lacks has a worker's role.
    pub fn policy(&self, group: &str) -> Option<&Value> {
        self.given
            .get(group)
            .or(self.policies.get(group))
            .or(self.policies.get("nodes"))
    }

    fn statements(&self, group: &str) -> impl Iterator<Item = &Value> {
        self.policy(group)
            .into_iter()
            .flat_map(|policy| policy["Statement"].as_array().unwrap())
    }

    pub fn allows(&self, group: &str, action: &str, resource: &str, context: &Context) -> bool {
        let applies = |statement: &Value| {
            assert_eq!(statement["Effect"], "Allow");
            texts(&statement["Action"]).any(|allowed| allowed == action)
                && texts(&statement["Resource"]).any(|pattern| is_like(resource, pattern, context))
                && statement["Condition"]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .all(|(operator, keys)| {
                        keys.as_object()
                            .unwrap()
                            .iter()
                            .all(|(key, wanted)| holds(operator, context.get(key), wanted, context))
                    })
        };
        !self.withheld.contains(&(group.into(), action.into())) && self.statements(group).any(applies)
    }
}

fn texts(value: &Value) -> impl Iterator<Item = &str> {
    value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice)
        .iter()
        .map(|text| text.as_str().unwrap())
}

fn holds(operator: &str, given: Option<&Vec<String>>, wanted: &Value, context: &Context) -> bool {
    let equals = |value: &String| texts(wanted).any(|it| it == value);
    let is_like = |value: &String| texts(wanted).any(|pattern| is_like(value, pattern, context));
    let mut values = given.into_iter().flatten();
    match operator {
        "Null" => equals(&given.is_none().to_string()),
        "StringEquals" | "Bool" => values.any(equals),
        "StringLike" | "ArnLike" => values.any(is_like),
        "ForAllValues:StringEquals" => values.all(equals),
        "ForAllValues:StringLike" => values.all(is_like),
        other => panic!("the model has no operator {other}"),
    }
}

/// With `*` and policy variables. A variable that the request lacks matches nothing.
fn is_like(text: &str, pattern: &str, context: &Context) -> bool {
    let (literal, rest) = pattern.split_at(pattern.find(['*', '$']).unwrap_or(pattern.len()));
    let Some(text) = text.strip_prefix(literal) else {
        return false;
    };
    if let Some((variable, rest)) = rest.strip_prefix("${").and_then(|rest| rest.split_once('}')) {
        let value = if variable.len() == 1 {
            Some(variable)
        } else {
            context.get(variable).map(|it| it[0].as_str())
        };
        return value
            .and_then(|value| text.strip_prefix(value))
            .is_some_and(|text| is_like(text, rest, context));
    }
    match rest.strip_prefix('*') {
        Some("") => true,
        Some(rest) => text.char_indices().any(|(at, _)| is_like(&text[at..], rest, context)),
        None => text == rest,
    }
}
