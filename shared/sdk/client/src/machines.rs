//! Renaming machines, and reading what their daemons wrote.

use outrigger_proto::v1::{
    ReadDaemonLogRequest, RenameRequest, daemon_service_client::DaemonServiceClient,
    machine_service_client::MachineServiceClient,
};

use crate::{Client, DaemonChunk, Result, answer};

impl Client {
    /// It is refused while placements name the machine, or the name is a deleted machine's that is still reserved, unless
    /// `force` is set.
    pub async fn rename_machine(&self, machine: &str, name: &str, force: bool) -> Result<()> {
        let request =
            RenameRequest { project: self.project.clone(), machine: machine.into(), name: name.into(), force };
        answer(MachineServiceClient::new(self.control()).rename(self.request(request))).await.map(drop)
    }

    /// The next chunks of a daemon's output on one machine, after the last one that was read. None means no more for now.
    pub async fn daemon_log(
        &self,
        daemon: &str,
        machine: &str,
        after: Option<&DaemonChunk>,
    ) -> Result<Vec<DaemonChunk>> {
        let (start, offset) = after.map_or((0, 0), |last| (last.start, last.offset + last.data.len() as u64));
        let request = ReadDaemonLogRequest {
            project: self.project.clone(),
            daemon: daemon.into(),
            machine: machine.into(),
            start,
            offset,
        };
        Ok(answer(DaemonServiceClient::new(self.control()).read_daemon_log(self.request(request))).await?.chunks)
    }
}
