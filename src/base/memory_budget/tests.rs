use std::fs;
use std::pin::pin;

use futures_util::FutureExt;

use super::*;

const MIB: usize = 1 << 20;

fn create_budget(limit: usize) -> &'static Budget {
    Box::leak(Box::new(Budget::new(limit)))
}

fn create_reservation(budget: &'static Budget, pool: Pool) -> Reservation {
    Reservation { budget, pool, pool_limit: usize::MAX, bytes: 0 }
}

/// Reserves `bytes` repeatedly until that fails.
fn fill_budget(budget: &'static Budget, pool: Pool, bytes: usize) -> Vec<Reservation> {
    let reserve = || {
        let mut reservation = create_reservation(budget, pool);
        reservation.try_grow(bytes).ok().map(|()| reservation)
    };
    std::iter::from_fn(reserve).collect()
}

#[test]
fn large_buffers_are_shed_before_evaluations_and_small_requests() {
    let budget = create_budget(256 * MIB);
    let buffers = fill_budget(budget, Pool::Requests, 4 * MIB);
    assert!(fill_budget(budget, Pool::Responses, 4 * MIB).is_empty());
    let evaluations = fill_budget(budget, Pool::Evaluation, 4 * MIB);
    let small_requests = fill_budget(budget, Pool::Requests, SMALL_BODY_BYTES);
    assert_eq!([buffers.len(), evaluations.len(), small_requests.len()], [24, 18, 1152]);
    drop((buffers, evaluations, small_requests));
    assert_eq!(budget.reserved.load(Relaxed), 0);
    assert!(budget.pool_totals.iter().all(|total| total.load(Relaxed) == 0));
}

#[test]
fn unreserved_memory_reduces_the_capacity_until_it_is_freed() {
    let budget = create_budget(256 * MIB);
    budget.update_unreserved(100 * MIB);
    assert_eq!(budget.capacity(), 140 * MIB);
    // A reservation that is not yet resident does not lower the estimate.
    let reservations = fill_budget(budget, Pool::Evaluation, 50 * MIB);
    budget.update_unreserved(110 * MIB);
    assert_eq!(budget.capacity(), 140 * MIB);
    drop(reservations);
    budget.update_unreserved(20 * MIB);
    assert_eq!(budget.capacity(), 220 * MIB);
}

#[tokio::test]
async fn grow_waits_for_a_release() {
    let budget = create_budget(256 * MIB);
    let blocking_reservations = fill_budget(budget, Pool::Evaluation, 150 * MIB);
    let mut reservation = create_reservation(budget, Pool::Evaluation);
    let mut growth = pin!(reservation.grow(150 * MIB));
    assert_eq!((&mut growth).now_or_never(), None);
    drop(blocking_reservations);
    assert_eq!(growth.await, Ok(()));
}

/// Runs `read_cgroup_limit` on a fake `/proc/self` and one mounted hierarchy containing `files`.
fn read_fake_limit(
    membership: &str,
    mount_root: &str,
    filesystem: &str,
    files: &[(&str, &str)],
) -> Option<usize> {
    let directory = tempfile::tempdir().unwrap();
    let mount_point = directory.path().join("mount");
    for (name, content) in files {
        let path = mount_point.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{content}\n")).unwrap();
    }
    let mountinfo = format!(
        "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 20 0:26 {mount_root} {} rw shared:4 - {filesystem}\n",
        mount_point.display()
    );
    fs::write(directory.path().join("mountinfo"), mountinfo).unwrap();
    fs::write(directory.path().join("cgroup"), membership).unwrap();
    procfs::read_cgroup_limit(directory.path())
}

#[test]
fn cgroup_v2_limit_is_the_lowest_among_ancestors() {
    let read_limit =
        |membership, files| read_fake_limit(membership, "/", "cgroup2 cgroup2 rw", files);
    let nested = [("a/memory.max", "300"), ("a/b/memory.max", "max"), ("a/b/c/memory.max", "500")];
    assert_eq!(read_limit("0::/a/b/c\n", &nested), Some(300));
    assert_eq!(read_limit("0::/\n", &[("memory.max", "700"), ("memory.high", "600")]), Some(600));
    assert_eq!(read_limit("0::/\n", &[("memory.max", "max")]), None);
}

#[test]
fn cgroup_v1_limit_includes_ancestors_above_the_mount() {
    let membership = "5:cpu,cpuacct:/other\n4:memory:/pod/container\n0::/\n";
    let read_limit =
        |root, files| read_fake_limit(membership, root, "cgroup cgroup rw,memory", files);
    let on_host =
        [("pod/memory.limit_in_bytes", "300"), ("pod/container/memory.limit_in_bytes", "500")];
    assert_eq!(read_limit("/", &on_host), Some(300));
    let in_container =
        [("memory.limit_in_bytes", "500"), ("memory.stat", "rss 1\nhierarchical_memory_limit 200")];
    assert_eq!(read_limit("/pod/container", &in_container), Some(200));
}
