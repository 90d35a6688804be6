//! More Soft-RoCE devices, for tests that spoil theirs.

use std::process::Command;

use verbring_testing::{Running, is_in_lab, run};

/// A device on a network interface of its own, which has the same name.
pub struct Device(pub &'static str);

impl Device {
    /// Its port is down. Its GID at index 1 will be 198.51.100.`host`.
    pub fn add(name: &'static str, host: u8) -> Self {
        assert!(is_in_lab());
        let device = Self(name);
        device.tell("ip link add NAME type dummy");
        device.tell(&format!("ip address add 198.51.100.{host}/32 dev NAME"));
        device.tell("rdma link add NAME type rxe netdev NAME");
        device
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ').map(|word| if word == "NAME" { self.0 } else { word });
        let mut command = Command::new(words.next().unwrap());
        command.args(words);
        command
    }

    fn tell(&self, line: &str) {
        run(&mut self.command(line)).success();
    }

    pub fn set_link(&self, state: &str) {
        self.tell(&format!("ip link set NAME {state}"));
    }

    /// The kernel finishes this only when the last user has closed the device.
    pub fn begin_removal(&self) -> Running {
        Running::start(&mut self.command("rdma link delete NAME"))
    }
}
