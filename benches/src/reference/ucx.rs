//! UCX's shared-memory transport, measured by its own `ucx_perftest`.

use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::child::{Child, PATIENCE};
use crate::cores::Cores;
use crate::protocol::Outcome;

const PROGRAM: &str = "ucx_perftest";

#[derive(Clone, Copy, Debug)]
pub enum Test {
    /// `put_bw` within one process, like the native writes.
    Put,
    /// `am_bw` between two processes.
    Message,
}

pub fn is_installed() -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(PROGRAM).is_file())
}

/// `ucx_perftest` takes a count and not a time. The count is chosen so that the test takes about
/// `duration` at typical rates.
pub fn measure(cores: &Cores, test: Test, duration: Duration) -> Result<Outcome> {
    let micros = duration.as_micros() as u64;
    let client = |name: &str, count: u64| {
        let mut command = Command::new(PROGRAM);
        command.args(["-t", name, "-x", "posix", "-d", "memory", "-s", "8", "-f", "-v"]);
        command.args(["-n", &count.to_string(), "-w", &(count / 20 + 1).to_string()]);
        command
    };
    let table = match test {
        Test::Put => output(client("put_bw", 50 * micros).arg("-l"), cores)?,
        Test::Message => {
            // Send few messages if there is only one core. The two processes then pass only a few
            // dozen in each time slice.
            let count = if cores.count() > 1 { 10 * micros } else { 500 };
            let port =
                TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port().to_string();
            let mut server = Command::new(PROGRAM);
            server.args(["-p", &port]).stdin(Stdio::null()).stdout(Stdio::null());
            let mut server = Child::spawn(&mut server, cores.take(1, 1), None)?;
            let start = Instant::now();
            // The server does not say when it is listening, so retry until the client succeeds.
            loop {
                match output(client("am_bw", count).args(["127.0.0.1", "-p", &port]), cores) {
                    Err(_) if server.is_running() && start.elapsed() < PATIENCE => {}
                    table => break table?,
                }
            }
        }
    };
    parse(&table).with_context(|| format!("{PROGRAM} printed no rate:\n{table}"))
}

fn output(command: &mut Command, cores: &Cores) -> Result<String> {
    let (mut reader, writer) = io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let mut child = Child::spawn(command, cores.take(0, 1), None)?;
    // Drop the command's copies of the pipe's write end, or the read below would never end.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let status = child.wait(PATIENCE).with_context(|| format!("{PROGRAM} does not end"))?;
    let mut text = String::new();
    reader.read_to_string(&mut text)?;
    ensure!(status.success(), "{PROGRAM} failed:\n{text}");
    Ok(text)
}

/// The last line of figures starts with the count and ends with the overall rate.
fn parse(table: &str) -> Option<Outcome> {
    table.lines().rev().find_map(|line| {
        let mut fields = line.split(',').map(str::trim);
        let count: u64 = fields.next()?.parse().ok()?;
        let rate: f64 = fields.next_back()?.parse().ok()?;
        Some(Outcome::new(count, Duration::try_from_secs_f64(count as f64 / rate).ok()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_is_found_among_other_output() {
        let table = "| Message size: 8 |\niterations,avg_mr,overall_mr\n500,900,1000\nUCX WARN\n";
        assert_eq!(parse(table), Some(Outcome::new(500, Duration::from_millis(500))));
        assert_eq!(parse("iterations,overall_mr\n500,0\n"), None);
    }
}
