//! Stock clients that list the fleet's Deployments and then watch them.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api,
    config::{KubeConfigOptions, Kubeconfig},
    runtime::watcher::{self, Event},
};
use outrigger_e2e::{Process, until};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

pub enum Follower {
    /// `get deployments -A -w`.
    Kubectl(Process),
    /// `follow.py`.
    Python(Process),
    KubeRs {
        lines: Arc<Mutex<Vec<String>>>,
        _task: AbortOnDropHandle<()>,
    },
}

/// A Deployment of the default namespace, as it was listed or as a change left it.
pub struct Change {
    /// LISTED, ADDED, MODIFIED or DELETED.
    pub event: &'static str,
    pub cluster: &'static str,
    pub name: String,
    pub replicas: u32,
}

impl Follower {
    pub async fn kube_rs(kubeconfig: &str, settings: watcher::Config) -> Self {
        let _ = Arc::unwrap_or_clone(outrigger_identity::tls::provider()).install_default();
        let (kubeconfig, options) = (Kubeconfig::read_from(kubeconfig).unwrap(), KubeConfigOptions::default());
        let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &options).await.unwrap();
        // It is read from the environment of the tests.
        config.proxy_url = None;
        let deployments = Api::<Deployment>::all(kube::Client::try_from(config).unwrap());
        let lines = Arc::new(Mutex::new(Vec::new()));
        let task = tokio::spawn(follow(deployments, settings, lines.clone()));
        Self::KubeRs { lines, _task: AbortOnDropHandle::new(task) }
    }

    /// What it has shown of the default namespace. The second word of each line is the name.
    fn seen(&mut self) -> Vec<String> {
        if let Self::Kubectl(process) | Self::Python(process) = self {
            assert!(process.ended().is_none(), "it has ended:\n{}{}", process.stdout(), process.stderr());
        }
        match self {
            Self::Kubectl(process) => {
                let row = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
                    ["default", name, cluster, ready, "0", "0", _age] => Some(format!("{cluster} {name} {ready}")),
                    ["NAMESPACE", "NAME", "CLUSTER", "READY", "UP-TO-DATE", "AVAILABLE", "AGE"] => None,
                    ["outrigger-system", ..] => None,
                    _ => panic!("kubectl printed {line:?}"),
                };
                process.stdout().split_inclusive('\n').filter(|line| line.ends_with('\n')).filter_map(row).collect()
            }
            Self::Python(process) => {
                let lines = process.json_lines().into_iter().filter(|line| line[0] == "default");
                lines.map(|line| line[1].as_str().unwrap().to_owned()).collect()
            }
            Self::KubeRs { lines, .. } => lines.lock().clone(),
        }
    }

    fn line_for(&self, Change { event, cluster, name, replicas }: &Change) -> String {
        match (self, *event) {
            (Self::Kubectl(_), _) => format!("{cluster} {cluster}.{name} 0/{replicas}"),
            (Self::KubeRs { .. }, "ADDED" | "MODIFIED") => format!("APPLIED {cluster}.{name} {replicas}"),
            _ => format!("{event} {cluster}.{name} {replicas}"),
        }
    }

    /// Waits until it has shown so many changes, and checks that they are these, in their order for each object.
    /// A second list would show as more of them.
    pub async fn has_seen(&mut self, done: &[Change]) {
        until("a client has seen every change", async || self.seen().len() >= done.len()).await;
        let mut both = [self.seen(), done.iter().map(|change| self.line_for(change)).collect()];
        for lines in &mut both {
            lines.sort_by_key(|line| line.split(' ').nth(1).map(str::to_owned));
        }
        assert_eq!(both[0], both[1]);
    }
}

async fn follow(deployments: Api<Deployment>, settings: watcher::Config, lines: Arc<Mutex<Vec<String>>>) {
    let mut events = watcher::watcher(deployments, settings).boxed();
    let mut listed = Vec::new();
    let line = |event: &str, Deployment { metadata, spec, .. }: Deployment| {
        let line = format!("{event} {} {}", metadata.name.unwrap(), spec.unwrap().replicas.unwrap());
        (metadata.namespace.unwrap() == "default").then_some(line)
    };
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(deployment)) => listed.extend(line("LISTED", deployment)),
            // As in a reflector, a list counts only once it is whole.
            Ok(Event::InitDone) => lines.lock().append(&mut listed),
            Ok(Event::Apply(deployment)) => lines.lock().extend(line("APPLIED", deployment)),
            Ok(Event::Delete(deployment)) => lines.lock().extend(line("DELETED", deployment)),
            Err(error) => {
                eprintln!("kube-rs: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
