//! etcd's keys and values.

use super::client::Client;
use super::replies::{Range, Transaction};
use agent_ports::{PortResult, Ports, Request};
use base64::prelude::*;
use serde_json::json;

fn encoded(text: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(text)
}

fn decoded(base64: &str) -> String {
    String::from_utf8_lossy(&BASE64_STANDARD.decode(base64).unwrap_or_default()).into()
}

/// What sorts after all that begins with `prefix`, which is ASCII.
fn end_of(prefix: &str) -> Vec<u8> {
    let mut end = prefix.as_bytes().to_vec();
    if let Some(last) = end.last_mut() {
        *last += 1;
    }
    end
}

impl Client {
    pub async fn get(&self, ports: &Ports, key: &str) -> PortResult<Option<String>> {
        let question = json!({ "key": encoded(key) });
        let range: Range = self.call(ports, "/v3/kv/range", Request::Ask(&question)).await?;
        Ok(range.kvs.first().map(|pair| decoded(&pair.value)))
    }

    pub async fn put(&self, ports: &Ports, key: &str, value: &str) -> PortResult<()> {
        let pair = json!({ "key": encoded(key), "value": encoded(value) });
        self.change(ports, "/v3/kv/put", &pair).await
    }

    /// The keys that begin with `prefix`, without it.
    pub async fn keys_under(&self, ports: &Ports, prefix: &str) -> PortResult<Vec<String>> {
        let mut keys = Vec::new();
        let mut from = prefix.to_owned();
        loop {
            let end = encoded(end_of(prefix));
            let question = json!({ "key": encoded(&from), "range_end": end, "keys_only": true, "limit": 1000 });
            let range: Range = self.call(ports, "/v3/kv/range", Request::Ask(&question)).await?;
            for pair in &range.kvs {
                let key = decoded(&pair.key);
                keys.extend(key.strip_prefix(prefix).map(String::from));
                from = format!("{key}\0");
            }
            if !range.more {
                return Ok(keys);
            }
        }
    }

    /// Whether there are keys under `prefix`, and each one's value begins with `start`. etcd compares, so no value
    /// comes here.
    pub async fn all_values_begin_with(&self, ports: &Ports, prefix: &str, start: &str) -> PortResult<bool> {
        let bound = |result: &str, value: &[u8]| {
            let end = encoded(end_of(prefix));
            json!({ "key": encoded(prefix), "range_end": end, "target": "VALUE", "result": result, "value": encoded(value) })
        };
        let question = json!({ "compare": [bound("GREATER", start.as_bytes()), bound("LESS", &end_of(start))] });
        let transaction: Transaction = self.call(ports, "/v3/kv/txn", Request::Ask(&question)).await?;
        Ok(transaction.succeeded)
    }
}
