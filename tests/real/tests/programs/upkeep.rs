use crate::{server, trial};

const QUOTA: u64 = 2 << 20;

#[tokio::test]
async fn a_real_etcd_takes_writes_again_once_it_is_compacted_defragmented_and_disarmed() {
    let Some(program) = trial::variable("REAL_ETCD") else {
        return;
    };
    crate::isolation::enter_own_network().unwrap();
    let directory = tempfile::tempdir().unwrap();
    let (_server, etcd) = server::etcd(&program, directory.path(), &[format!("--quota-backend-bytes={QUOTA}")]).await;
    let ports = &server::ports();
    while etcd.put(ports, "/key", &"x".repeat(100_000)).await.is_ok() {}
    let full = etcd.database(ports).await.unwrap();
    assert_eq!(etcd.members_without_space(ports).await.unwrap(), [&*full.member_id]);
    assert!(full.is_leader && full.size_in_use > QUOTA / 2, "{full:?}");
    assert!(
        etcd.take_turn(ports, "a").await.is_err(),
        "a lock can be had during the alarm"
    );
    assert!(etcd.get(ports, "/key").await.unwrap().is_some());

    for _ in 0..2 {
        etcd.compact(ports, full.revision).await.unwrap();
    }
    let compacted = etcd.database(ports).await.unwrap();
    assert!(
        compacted.size_in_use < QUOTA / 2 && compacted.file_size >= full.file_size,
        "{compacted:?}"
    );
    etcd.defragment(ports).await.unwrap();
    assert!(etcd.database(ports).await.unwrap().file_size < QUOTA / 2);
    etcd.clear_space_alarm(ports, &full.member_id).await.unwrap();
    assert_eq!(etcd.members_without_space(ports).await.unwrap(), [""; 0]);
    etcd.put(ports, "/key", "again").await.unwrap();
}
