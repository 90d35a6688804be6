//! The smallest runner: `cargo run -p verbring-vm --example run -- PROGRAM [ARG...]`.

use std::{env, process};

use verbring_vm::{DEFAULT_MEMORY, Error, Exit, Program, Vm};

fn run() -> Result<Exit, Error> {
    let mut words = env::args_os().skip(1);
    let name = words.next().unwrap_or_default();
    let program = Program::find(&name, &words.collect::<Vec<_>>())?;
    Vm::new(DEFAULT_MEMORY)?.run(program)
}

fn main() {
    let exit = run().unwrap_or_else(|error| {
        eprintln!("{error}");
        process::exit(error.exit_status())
    });
    if let Exit::Fault(fault) = &exit {
        eprintln!("{fault}");
    }
    exit.end_process()
}
