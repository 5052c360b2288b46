//! A child cgroup with a memory limit, for one process that a test starts.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

/// Removed when dropped, which must be after its process has exited.
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// Fails unless this user may create a memory cgroup below its own.
    pub fn create(name: &str, limit_bytes: usize) -> io::Result<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup")?;
        let find_path = |marker| memberships.lines().find_map(|line| line.split_once(marker));
        let (mount_point, parent, limit_file) = match (find_path(":memory:/"), find_path("0::/")) {
            (Some((_, parent)), _) => ("/sys/fs/cgroup/memory", parent, "memory.limit_in_bytes"),
            (_, Some((_, parent))) => ("/sys/fs/cgroup", parent, "memory.max"),
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        let directory = Path::new(mount_point).join(parent).join(name);
        fs::create_dir(&directory)?;
        let cgroup = Self(directory);
        fs::write(cgroup.0.join(limit_file), limit_bytes.to_string())?;
        Ok(cgroup)
    }

    /// A command that joins the cgroup, and then executes `program`.
    pub fn create_command(&self, program: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo $$ > "$0/cgroup.procs" && exec "$@""#]);
        command.arg(&self.0).arg(program);
        command
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        drop(fs::remove_dir(&self.0));
    }
}
