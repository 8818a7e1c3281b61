//! A proxy or an endpoint that the boot config gives. HTTP clients read theirs from the environment, which a process with threads
//! cannot safely change, so the agent starts itself anew.

use agent_core::Handle;
use std::os::unix::process::CommandExt;
use std::time::Duration;

/// Returns only if that fails. A variable that the unit sets wins, which also makes this happen at most once for each.
pub async fn adopt(handle: &Handle) -> std::io::Error {
    // Often at first, while every call to AWS fails for want of it.
    for waited in 0_u64.. {
        let mut missing = handle.inherited_variables();
        missing.retain(|name, _| std::env::var_os(name).is_none());
        if !missing.is_empty() {
            tracing::info!(
                "starting again, with the boot config's {}",
                agent_model::text::list(missing.keys())
            );
            let program = std::env::current_exe().unwrap_or("/proc/self/exe".into());
            return std::process::Command::new(program)
                .arg0("agent")
                .args(std::env::args_os().skip(1))
                .envs(missing)
                .exec();
        }
        tokio::time::sleep(Duration::from_millis((250 + waited * 50).min(30_000))).await;
    }
    std::future::pending().await
}
