//! Looking at a joined machine's directory, whose agent may be running.

use std::{fs::File, io, path::Path};

use outrigger_identity::{PeerRole, authority::certificate_request, files};
use outrigger_proto::v1::RenewRequest;

use crate::{Error, Machine, Reach, UNKNOWN, control, directory::Record, in_time};

impl Machine {
    /// The CAs and the services that it knows.
    pub fn services_in(dir: &Path) -> io::Result<(String, Vec<(PeerRole, String)>)> {
        let Record { ca_bundle, control, worker_ingress, node_edge, .. } = Record::read(dir)?;
        let roles = [PeerRole::Control, PeerRole::WorkerIngress, PeerRole::NodeEdge];
        Ok((ca_bundle, roles.into_iter().zip([control, worker_ingress, node_edge]).collect()))
    }

    pub fn is_running_in(dir: &Path) -> bool {
        File::open(dir.join("starts")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// Asks control whether it still takes the machine, and gives its name.
    pub async fn check_standing(dir: &Path) -> Result<String, Error> {
        let record = Record::read(dir)?;
        let certificate_request = certificate_request(&files::read(&dir.join("machine.key"))?)?.into();
        let request = RenewRequest { machine_uid: record.uid, certificate_request, dry_run: true };
        let answer = in_time(control(&Reach::default(), &record.control, &record.ca_bundle)?.renew(request)).await;
        answer.map(|_| record.name).map_err(|status| Error::of_call(&status, UNKNOWN))
    }
}
