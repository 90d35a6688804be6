//! The resource limits that the runner keeps for the program.
//! These are `RLIMIT_AS`, `RLIMIT_DATA` and `RLIMIT_NOFILE`. The host kernel would count the runner's
//! own memory and descriptors against them, so the runner raises the host's limits as far as it may
//! and enforces the program's itself. The host enforces all other limits.

use parking_lot::Mutex;
use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};

use crate::Guest;

/// The kernel's `struct rlimit`: the soft limit, then the hard one.
pub type Limit = [u64; 2];

pub struct Limits {
    address_space: Mutex<Limit>,
    data: Mutex<Limit>,
    descriptors: Mutex<Limit>,
}

pub fn host_limit(resource: Resource) -> Limit {
    let Rlimit { current, maximum } = getrlimit(resource);
    [current, maximum].map(|value| value.unwrap_or(libc::RLIM_INFINITY))
}

fn raise_on_host(resource: Resource, hard: u64) -> Result<()> {
    let most = Some(hard.max(host_limit(resource)[1]));
    setrlimit(resource, Rlimit { current: most, maximum: most })
}

impl Limits {
    pub fn take_over() -> Result<Self> {
        let take = |resource| -> Result<Mutex<Limit>> {
            let limit = host_limit(resource);
            raise_on_host(resource, 0).map(|()| Mutex::new(limit))
        };
        Ok(Self {
            address_space: take(Resource::As)?,
            data: take(Resource::Data)?,
            descriptors: take(Resource::Nofile)?,
        })
    }

    /// Passes the soft limits to the guest's memory and descriptor table, which enforce them.
    pub fn apply(&self, guest: &Guest) {
        guest.memory.set_limits(self.address_space.lock()[0], self.data.lock()[0]);
        guest.descriptors.set_limit(self.descriptors.lock()[0]);
    }

    /// Returns a limit and installs `new` if given. Gives `None` for a limit that is the host's.
    pub fn swap(&self, resource: u32, new: Option<Limit>) -> Result<Option<Limit>> {
        let (resource, mut limit) = match resource {
            libc::RLIMIT_AS => (Resource::As, self.address_space.lock()),
            libc::RLIMIT_DATA => (Resource::Data, self.data.lock()),
            libc::RLIMIT_NOFILE => (Resource::Nofile, self.descriptors.lock()),
            _ => return Ok(None),
        };
        let old = *limit;
        if let Some([soft, hard]) = new {
            if soft > hard {
                return Err(Errno::INVAL);
            }
            if hard > old[1] && !geteuid().is_root() {
                return Err(Errno::PERM);
            }
            raise_on_host(resource, hard)?;
            *limit = [soft, hard];
        }
        Ok(Some(old))
    }
}
