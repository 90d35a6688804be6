//! What a rank costs when there are many.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use verbring_testing::Running;

use crate::job::{Job, processes, program};
use crate::mpirun::OPENIB;

const MIB: u64 = 1 << 20;
/// KVM's own memory for a guest, which no file shows by process. It is about 10 MiB.
const KVM_ALLOWANCE: u64 = 16 * MIB;

/// The sum of these fields of a file in `/proc`, in bytes.
fn sum_of(process: u32, file: &str, fields: &[&str]) -> u64 {
    let text = fs::read_to_string(format!("/proc/{process}/{file}")).unwrap();
    let value = |field: &&str| {
        let rest = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        rest.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
    };
    fields.iter().map(value).sum()
}

/// Guest RAM in use, mapped or not. A process holds its peers' RAM too, but maps its own first.
fn guest_ram(process: u32) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    let first = maps.lines().find(|line| line.contains("verbring-ram")).unwrap();
    let inode: u64 = first.split_whitespace().nth(4).unwrap().parse().unwrap();
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten();
    let memfds = descriptors.filter(|entry| {
        fs::read_link(entry.path()).is_ok_and(|to| to.to_string_lossy().starts_with("/memfd:"))
    });
    let sizes: HashMap<u64, u64> = (memfds.flat_map(|entry| fs::metadata(entry.path())))
        .map(|status| (status.ino(), status.blocks() * 512))
        .collect();
    sizes[&inode]
}

#[test]
fn thirty_two_ranks_need_under_64_mib_each_for_an_all_to_all() {
    let Some(job) = Job::new(32) else { return };
    let mut running = Running::start(job.command(OPENIB, &program("crowd")).stdin(Stdio::piped()));
    let mut totals = [0; 2];
    for process in processes(&mut running) {
        // This counts the program's own memory and Open MPI's buffers too.
        let shared = guest_ram(process).max(sum_of(process, "smaps_rollup", &["Pss_Shmem:"]));
        let rest = sum_of(process, "smaps_rollup", &["Pss_Anon:", "Pss_File:"])
            + sum_of(process, "status", &["VmPTE:"]);
        assert!(shared + rest + KVM_ALLOWANCE < 64 * MIB, "{shared} and {rest} bytes");
        totals[0] += shared;
        totals[1] += rest;
    }
    let [shared, rest] = totals.map(|total| total as f64 / (32 * MIB) as f64);
    println!("MiB per rank: {shared:.1} of shared memory, and {rest:.1} of other memory");
    running.say("measured");
    job.assert_passed(running.finish());
    job.assert_carried(31);
}
