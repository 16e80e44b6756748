//! Taking over a state that 0.1.0 stored as a secret. No migration can, since only control can decrypt it.

use bytes::Bytes;
use outrigger_db::architectures::Due;
use outrigger_orders::{Seen, state::Version};

use super::{
    Reconciler,
    custody::{Additions, Behind, Custody, Host},
    hosts::Machine,
    order::secret_name,
    tick::State,
};

impl Reconciler {
    pub(super) async fn take_over(
        &self,
        due: &Due,
        state: &mut State,
        machines: &[Machine],
        additions: &mut Additions,
    ) -> anyhow::Result<()> {
        let State { status, memory, custody, .. } = state;
        let home = machines.iter().find(|machine| machine.site.name == status.machine).map(Machine::host);
        let home = home.unwrap_or_else(|| Host { uid: String::new(), name: status.machine.clone() });
        // That release left its copy behind when a state was too large, or an apply was cut off.
        let behind = memory.owns.map(|_| Behind { host: home.clone(), apply: String::new() });
        *custody = Custody { home: Some(home), behind, ..Custody::default() };
        // Its machine's reply is of another form.
        memory.tick.iter_mut().for_each(|tick| tick.record.generation = 0);

        let [kept] = self.0.secrets.kept(&due.project, [secret_name(due.resource.uid, "state")]).await??;
        let Some(kept) = kept.map(Bytes::from) else { return Ok(()) };
        let Ok(version) = Version::of(&kept) else {
            custody.doubt = Some("control's copy of the state was damaged before the upgrade".into());
            return Ok(());
        };
        let blobs = &self.0.blobs(&due.project).await?;
        outrigger_proto::put_blob(&version.digest, &kept, |part| blobs.put(part)).await?;
        custody.known = Some(Seen::of(&version));
        custody.head = Some(additions.add(&version, "upgrade", &status.machine, true));
        Ok(())
    }
}
