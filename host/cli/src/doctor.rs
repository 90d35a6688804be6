//! `verbring doctor`: what this machine has, and what to do about what it lacks.

use std::fs;
use std::io::{self, Write};

use anyhow::{Result, ensure};
use rustix::process::{Resource, getrlimit};
use verbring_abi::verbs::port_state;
use verbring_host::hca::Hca;
use verbring_ibverbs::RealHca;
use verbring_soft_hca::SoftHca;

enum Finding {
    Good(String),
    /// Guests run, but some feature or speed is missing.
    Note(String),
    /// Guests cannot run.
    Problem(String),
}

use Finding::{Good, Note, Problem};

fn kvm() -> Finding {
    match verbring_vm::backend() {
        Ok(name) if name == "PVM" => {
            Note("PVM, whose exits cost many times hardware's; use VT-x or AMD-V if you can".into())
        }
        Ok(name) => Good(name),
        Err(error) => Problem(error.to_string()),
    }
}

fn io_uring() -> Finding {
    match verbring_host::check_io_uring() {
        Ok(()) => Good("workers sleep in it".into()),
        Err(error) => Note(format!(
            "{error}, so workers sleep in poll; use Linux 6.1 or later, and allow io_uring in \
             seccomp and kernel.io_uring_disabled"
        )),
    }
}

fn software_adapter() -> Finding {
    match SoftHca::new() {
        Ok(adapter) => Good(adapter.name().into()),
        Err(error) => Problem(format!("{error}; allow memfd_create and abstract Unix sockets")),
    }
}

fn real_adapter(name: &str) -> Finding {
    let adapter = match RealHca::open(name) {
        Ok(adapter) => adapter,
        Err(error) => {
            return Note(format!("{name}: {error}; check its driver and /dev/infiniband"));
        }
    };
    let ports = 1..=adapter.query_device().map_or(0, |attr| attr.phys_port_cnt);
    let is_active =
        |port: &u8| adapter.query_port(*port).is_ok_and(|attr| attr.state == port_state::ACTIVE);
    match Vec::from_iter(ports.filter(is_active)) {
        none if none.is_empty() => {
            Note(format!("{name} has no active port; check the cable and the subnet manager"))
        }
        active => Good(format!("{name}, active ports {active:?}")),
    }
}

fn real_adapters() -> Vec<Finding> {
    match RealHca::names() {
        Err(error) => vec![Note(format!("{error}; install libibverbs1 and ibverbs-providers"))],
        Ok(names) if names.is_empty() => vec![Note(
            "libibverbs finds none; to reach other machines, load an adapter's driver or Soft-RoCE"
                .into(),
        )],
        Ok(names) => names.iter().map(|name| real_adapter(name)).collect(),
    }
}

fn locked_memory(limit: Option<u64>) -> Finding {
    limit.map_or(Good("unlimited".into()), |bytes| {
        Note(format!(
            "{} KiB, which bounds what a real adapter can register; raise it with `ulimit -l \
             unlimited` or memlock in /etc/security/limits.conf",
            bytes >> 10
        ))
    })
}

/// `setting` is the content of [`HUGE_PAGES`]: a list of choices, with the current one in brackets.
fn huge_pages(setting: &str) -> Finding {
    match setting.split(['[', ']']).nth(1) {
        Some(choice @ ("always" | "within_size" | "force")) => {
            Good(format!("{choice}, for guest memory"))
        }
        _ => Note(format!(
            "off for guest memory, so large transfers may be slower; write always to {HUGE_PAGES}"
        )),
    }
}

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";

fn cores(count: usize) -> Finding {
    match count {
        ..2 => Note(
            "1, which a guest shares with its worker; allow two with taskset or the cgroup".into(),
        ),
        _ => Good(format!(
            "{count}, for {} at full speed",
            match count / 2 {
                1 => "1 guest".into(),
                guests => format!("{guests} guests"),
            }
        )),
    }
}

pub fn run() -> Result<()> {
    let mut findings =
        vec![("KVM", kvm()), ("io_uring", io_uring()), ("software adapter", software_adapter())];
    findings.extend(real_adapters().into_iter().map(|finding| ("real adapter", finding)));
    findings.extend([
        ("locked memory", locked_memory(getrlimit(Resource::Memlock).current)),
        ("huge pages", huge_pages(&fs::read_to_string(HUGE_PAGES).unwrap_or_default())),
        ("cores", cores(std::thread::available_parallelism().map_or(1, usize::from))),
    ]);
    for (topic, finding) in &findings {
        let (verdict, text) = match finding {
            Good(text) => ("ok", text),
            Note(text) => ("note", text),
            Problem(text) => ("PROBLEM", text),
        };
        writeln!(io::stdout(), "{verdict:8}{topic:18}{text}")?;
    }
    let fit = !findings.iter().any(|(_, finding)| matches!(finding, Problem(_)));
    ensure!(fit, "`verbring run` cannot work until each PROBLEM is mended");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lack_is_told_from_plenty_and_has_a_remedy() {
        for (good, lacking, remedy) in [
            (locked_memory(None), locked_memory(Some(65536)), "64 KiB"),
            (
                huge_pages("[always] advise never"),
                huge_pages("always advise [never]"),
                "write always",
            ),
            (cores(2), cores(1), "taskset"),
        ] {
            assert!(matches!((good, lacking), (Good(_), Note(text)) if text.contains(remedy)));
        }
    }
}
