//! What the IAM policies of nodes and of people are both made of.

use serde_json::{Value, json};
use std::collections::BTreeSet;

/// Beside `kms:CreateGrant`, what the EBS User Guide asks of whoever uses an encrypted volume.
pub(super) const VOLUME_KEY_ACTIONS: [&str; 4] = [
    "kms:Decrypt",
    "kms:DescribeKey",
    "kms:GenerateDataKeyWithoutPlaintext",
    "kms:ReEncrypt*",
];

/// Text that a policy takes literally.
pub(super) fn literal(text: &str) -> String {
    text.chars()
        .map(|c| {
            if "*?$".contains(c) {
                format!("${{{c}}}")
            } else {
                c.into()
            }
        })
        .collect()
}

pub(super) fn only_through_s3() -> Value {
    json!({ "StringLike": { "kms:ViaService": "s3.*" } })
}

/// `None` if it would have no action or no resource.
pub(super) fn statement(
    sid: &str,
    actions: &[&str],
    resources: impl IntoIterator<Item = String>,
    condition: Value,
) -> Option<Value> {
    let resources = BTreeSet::from_iter(resources);
    let mut statement = json!({ "Sid": sid, "Effect": "Allow", "Action": actions, "Resource": resources });
    if !condition.is_null() {
        statement["Condition"] = condition;
    }
    (!actions.is_empty() && !resources.is_empty()).then_some(statement)
}
