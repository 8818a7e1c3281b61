use crate::agent;
use agent_model::finding::Code;
use agent_model::status::Status;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;

/// A blocked status and then a ready one, from the real engine.
fn statuses() -> [Status; 2] {
    agent_sim::simulate(1, async |world| {
        world.cloud(|cloud| cloud.unstore("join/token"));
        let node = world.worker();
        node.names(Code::StoreObjectMissing, &[]).await;
        let blocked = node.status();
        world.cloud(|cloud| cloud.store("join/token", agent_sim::example::TOKEN));
        [blocked, node.converges().await]
    })
}

/// Answers with each status in turn, and then with the last one for ever.
fn daemon(directory: &tempfile::TempDir, statuses: &[Status]) -> String {
    serve(
        directory,
        statuses
            .iter()
            .map(|status| serde_json::to_string(status).unwrap())
            .collect(),
    )
}

/// In place of an empty body it says nothing, until the client hangs up.
fn serve(directory: &tempfile::TempDir, bodies: Vec<String>) -> String {
    let socket = format!("{}/agent.sock", directory.path().display());
    let listener = UnixListener::bind(&socket).unwrap();
    std::thread::spawn(move || {
        for (count, stream) in listener.incoming().flatten().enumerate() {
            BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .find(String::is_empty);
            let body = &bodies[count.min(bodies.len() - 1)];
            match body.is_empty() {
                true => _ = std::io::copy(&mut &stream, &mut std::io::sink()),
                false => {
                    _ = write!(
                        &stream,
                        "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}",
                        body.len()
                    )
                }
            }
        }
    });
    socket
}

#[test]
fn status_leads_with_the_cause_and_shows_what_it_blocks() {
    let (directory, [blocked, ready]) = (tempfile::tempdir().unwrap(), statuses());
    let socket = daemon(&directory, &[blocked.clone(), blocked, ready]);
    let ran = agent(&["status", "--socket", &socket], "");
    let lines: Vec<&str> = ran.out.lines().collect();
    assert_eq!(
        (ran.code, lines[2]),
        (
            1,
            "error[store-object-missing]: s3://example-state/demo/join/token seems not to exist, but S3 confirms that only to a role that may list"
        )
    );
    assert!(
        lines
            .iter()
            .any(|line| line.starts_with("register  blocked") && line.ends_with("needs kubelet")),
        "{}",
        ran.out
    );
    let ran = agent(&["status", "--json", "--socket", &socket], "");
    assert_eq!(
        (ran.code, &ran.json()["findings"][0]["code"]),
        (1, &"store-object-missing".into())
    );
    assert_eq!(agent(&["status", "--socket", &socket], "").code, 0);
}

#[test]
fn commands_for_the_daemon_exit_with_3_without_one() {
    for command in ["pause", "resume", "apply"] {
        let ran = agent(&[command, "--socket", "/nonexistent/agent.sock"], "");
        assert!(
            ran.code == 3 && ran.err.contains("does not answer on /nonexistent/agent.sock"),
            "{}",
            ran.err
        );
    }
}

#[test]
fn wait_ends_when_the_node_is_ready_or_time_is_up() {
    let (directory, [blocked, ready]) = (tempfile::tempdir().unwrap(), statuses());
    let socket = daemon(&directory, &[blocked.clone(), blocked, ready]);
    assert_eq!(agent(&["wait", "--timeout", "0", "--socket", &socket], "").code, 1);
    let ran = agent(&["wait", "--socket", &socket], "");
    assert!(
        ran.code == 0 && ran.out.contains("join/token") && ran.out.ends_with("The node is ready.\n"),
        "{}",
        ran.out
    );
}

#[test]
fn a_dead_daemon_leaves_its_last_status_and_its_age() {
    let (directory, [mut blocked, _]) = (tempfile::tempdir().unwrap(), statuses());
    let socket = format!("{}/agent.sock", directory.path().display());
    assert_eq!(agent(&["status", "--socket", &socket], "").code, 3);
    assert_eq!(agent(&["wait", "--timeout", "0s", "--socket", &socket], "").code, 3);

    blocked.time = agent_model::status::timestamp(std::time::SystemTime::now() - agent_sim::secs(3 * 86_400));
    std::fs::write(
        directory.path().join("status.json"),
        serde_json::to_vec(&blocked).unwrap(),
    )
    .unwrap();
    let ran = agent(&["status", "--socket", &socket], "");
    assert!(
        ran.code == 3 && ran.out.contains("saved 3d ago") && ran.out.contains("join/token"),
        "{}",
        ran.out
    );
    assert_eq!(
        agent(&["status", "--json", "--socket", &socket], "").json()["live"],
        false
    );
}

#[test]
fn only_a_daemon_that_is_gone_is_called_not_running() {
    let directory = tempfile::tempdir().unwrap();
    let slow = agent(&["status", "--socket", &serve(&directory, vec![String::new()])], "");
    assert!(slow.code == 3 && slow.out.starts_with("Not answering"), "{}", slow.out);
    let abandoned = format!("{}/abandoned.sock", directory.path().display());
    drop(UnixListener::bind(&abandoned).unwrap());
    for socket in [&abandoned, "/nonexistent/agent.sock"] {
        let gone = agent(&["status", "--socket", socket], "");
        assert!(gone.out.starts_with("Not running"), "{}", gone.out);
    }
}

#[test]
fn cluster_status_reads_reports_and_admits_what_it_cannot_know() {
    let (store, [mut blocked, _]) = (tempfile::tempdir().unwrap(), statuses());
    blocked.time = agent_model::status::timestamp(std::time::SystemTime::now());
    blocked.findings[0].summary += "\x1b[2J";
    std::fs::create_dir(store.path().join("status")).unwrap();
    std::fs::write(
        store.path().join("status/i-0123.json"),
        serde_json::to_vec(&blocked).unwrap(),
    )
    .unwrap();
    std::fs::write(store.path().join("cluster.toml"), agent_sim::example::CONFIG).unwrap();
    let ran = agent(
        &[
            "cluster",
            "status",
            "--store",
            &format!("file://{}", store.path().display()),
        ],
        "",
    );
    for expected in [
        "i-0123               blocked",
        "error[store-object-missing]",
        "\\u{1b}[2J",
        "unknown: which instances hold etcd's volumes",
    ] {
        assert!(
            ran.code == 1 && ran.out.contains(expected),
            "{expected}: {}{}",
            ran.out,
            ran.err
        );
    }
}

#[test]
fn aws_is_reached_through_the_configured_proxy() {
    let proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", proxy.local_addr().unwrap());
    // It refuses each request, and quotes the request's first line as the reason.
    std::thread::spawn(move || {
        for stream in proxy.incoming().flatten() {
            let request: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let body = format!(
                "<Error><Code>AccessDenied</Code><Message>{}</Message></Error>",
                request[0].replace('&', "&amp;")
            );
            write!(
                &stream,
                "HTTP/1.1 403 Forbidden\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            )
            .ok();
        }
    });
    let environment = [
        ("HTTP_PROXY", &*address),
        ("AWS_ACCESS_KEY_ID", "test"),
        ("AWS_SECRET_ACCESS_KEY", "test"),
    ];
    let ran = crate::agent_with(&environment, &["cluster", "status", "--store", "s3://state/prod"], "");
    assert!(
        ran.code == 1 && ran.err.contains("GET http://127.0.0.1:1/state/prod/cluster.toml"),
        "{}",
        ran.err
    );
}

#[test]
fn timings_lead_through_the_phase_that_held_the_boot_up() {
    let (directory, [blocked, ready]) = (tempfile::tempdir().unwrap(), statuses());
    let socket = daemon(&directory, &[blocked, ready]);
    let timings = |words: &[&str]| agent(&[&["status", "--timings", "--socket", &socket], words].concat(), "");
    let ran = timings(&[]);
    let row = |phase: &str| ran.out.lines().find(|line| line.starts_with(phase)).unwrap_or_default();
    assert!(
        ran.code == 1 && row("kubelet").ends_with("#>") && ran.out.contains("Not yet ready"),
        "{}",
        ran.out
    );
    assert_eq!(row("register"), "");

    let ran = timings(&[]);
    assert!(
        ran.code == 0 && ran.out.contains(" > kubelet > register > cni > join\n"),
        "{}",
        ran.out
    );
    let status = timings(&["--json"]).json();
    let phase = |name: &serde_json::Value| {
        status["phases"]
            .as_array()
            .unwrap()
            .iter()
            .find(|phase| phase["name"] == *name)
    };
    let path: Vec<_> = status["critical_path"]
        .as_array()
        .unwrap()
        .iter()
        .map(|name| phase(name).unwrap())
        .collect();
    assert_eq!(
        (&path[0]["name"], &path[0]["started_after_seconds"]),
        (&"identity".into(), &0.0.into())
    );
    assert!(path.windows(2).all(|pair| pair[1]["waited_for"] == pair[0]["name"]));
    assert!(path.is_sorted_by_key(|phase| phase["started_after_seconds"].as_f64()));
}

#[test]
fn leaving_outlasts_an_answer_that_never_comes() {
    let left = agent_sim::simulate(1, async |world| {
        let node = world.worker();
        node.scale("Terminated", None);
        node.until(agent_sim::secs(60), "the end of leaving", |status| {
            status
                .phases
                .iter()
                .any(|phase| phase.name == "leave" && phase.state == agent_model::status::State::Ready)
        })
        .await
    });
    let directory = tempfile::tempdir().unwrap();
    let socket = serve(
        &directory,
        vec![
            r#"{"leaving": true}"#.into(),
            String::new(),
            serde_json::to_string(&left).unwrap(),
        ],
    );
    let ran = agent(&["leave", "--yes", "--if-powering-off", "--socket", &socket], "");
    assert_eq!((ran.code, &*ran.err), (0, ""));
}
