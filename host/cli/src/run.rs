//! `verbring run`.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::PathBuf;

use clap::ValueEnum;
use verbring_host::{Config, Limit, MAX_WORKERS};
use verbring_vm::{DEFAULT_MEMORY, Exit, Program, Vm};

use crate::output_file::OutputFile;
use crate::{adapter, debugging, device, environment, presence, stats};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Transport {
    /// Shared rings and a doorbell
    Ring,
    /// One VM exit per call
    Exit,
}

#[derive(clap::Args)]
pub struct Options {
    /// How posts and polls reach the host
    #[arg(long, value_enum, default_value = "ring")]
    transport: Transport,
    /// The adapter: a real one such as `mlx5_0`, `soft` for the software adapter, `soft-eth` for the
    /// same on Ethernet, or `auto` for the first real one with an active port, and otherwise `soft`
    #[arg(long, value_name = "NAME", default_value = "auto", overrides_with = "hca")]
    hca: String,
    /// Make Open MPI, MPICH and UCX use verbs and nothing else, and fail if the program never opens
    /// the device. Your own variables win
    #[arg(long)]
    only_verbs: bool,
    /// Have the host carry every message between guests, as on a real adapter
    #[arg(long)]
    no_direct: bool,
    /// Make every post of a receive wait until the real adapter has it. With `=false` a message can
    /// arrive before its receive, unless it answers a send that this guest posted later
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true")]
    #[arg(num_args = 0..=1, require_equals = true, action = clap::ArgAction::Set)]
    strict_receives: bool,
    /// The number of host threads that serve the rings
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=MAX_WORKERS as i64))]
    workers: u16,
    /// Pin the workers to these processors in turn, such as 1,3
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    worker_cpus: Vec<usize>,
    /// How much the guest may map, such as 512M. Only pages in use cost memory [default: 64G]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,
    /// Change one of the guest's limits, such as qps=100 or registered-bytes=2g
    #[arg(long = "limit", value_name = "NAME=VALUE", value_parser = limit)]
    limits: Vec<(Limit, u64)>,
    /// At the end, write exit counts and batch sizes to this file as JSON. In its name, %r is the
    /// MPI rank and %p the process id
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// An inherited socket on which each byte is answered with the statistics so far.
    #[arg(long, hide = true)]
    stats_socket: Option<RawFd>,
    #[command(flatten)]
    pub debugging: debugging::DebugOptions,
    /// An x86-64 Linux program, found on PATH, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn size(text: &str) -> Result<u64, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text);
    bytes.map_err(|_| "expected a size such as 512M, 2g or 1.5GiB".into())
}

fn limit(text: &str) -> Result<(Limit, u64), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE, such as qps=100")?;
    // This avoids `join`, which the optimiser unrolls over the constant list, and that takes it many
    // minutes.
    let names = || String::from_iter(Limit::ALL.iter().map(|limit| format!(" {}", limit.name())));
    let limit = Limit::ALL.iter().find(|limit| limit.name() == name);
    Ok((*limit.ok_or_else(|| format!("the limits are{}", names()))?, size(value)?))
}

pub fn run(options: Options) -> anyhow::Result<Exit> {
    let socket = options.stats_socket.map(stats::adopt_socket).transpose()?;
    let file =
        options.stats.as_deref().map(|name| OutputFile::prepare("--stats", "statistics", name));
    let file = file.transpose()?;
    // SAFETY: no thread has been started.
    let only_verbs = unsafe { environment::prepare(options.only_verbs) };
    let program = Program::find(&options.command[0], &options.command[1..])?;
    // SAFETY: no thread has been started. The guest has its copy of the environment already.
    unsafe { adapter::prepare_environment() };
    let hca = adapter::open(&options.hca)?;
    let mut vm = Vm::new(options.memory.unwrap_or(DEFAULT_MEMORY))?;
    presence::announce(&mut vm, &*hca)?;

    let mut config = Config::default();
    config.rings = options.transport == Transport::Ring;
    config.direct = !options.no_direct;
    config.strict_receives = options.strict_receives;
    config.workers = options.workers.into();
    config.worker_cpus = options.worker_cpus;
    for (limit, most) in options.limits {
        config.limits[limit] = most;
    }
    let device = device::attach(&mut vm, hca, config)?;
    let source = stats::Source::new(device.clone(), vm.guest());
    let server = socket.map(|socket| source.serve(socket)).transpose()?;
    let aids = debugging::Aids::attach(&options.debugging, &mut vm)?;

    let end = vm.run(program)?;
    // A profile that cannot be written must not cost the statistics too.
    let finished = aids.finish(&end);
    drop(server);
    if let Some(file) = file {
        file.write(&format!("{:#}\n", source.read()))?;
    }
    finished?;
    if let (Some(only_verbs), Exit::Code(0)) = (only_verbs, &end) {
        only_verbs.check(&device.stats())?;
    }
    Ok(end)
}
