//! Which providers stand behind a name that a caller asks for.

use std::{collections::BTreeMap, sync::Arc};

use outrigger_model::{
    kinds::{ModelSpec, Models, ProviderSpec},
    names::spellings,
};

use super::{Directory, Project, Provider};

/// Providers of which any may serve a request. The first one's queue applies.
#[derive(Clone)]
pub struct Target {
    pub providers: BTreeMap<String, Arc<ProviderSpec>>,
    /// As they name it. Empty for a request that names none.
    pub model: String,
}

impl Provider {
    /// Those in a cluster, unless that is empty.
    fn models<'a>(&'a self, cluster: &'a str) -> impl Iterator<Item = &'a String> {
        let there = move || self.models.values().filter(move |(own, _)| cluster.is_empty() || own == cluster);
        let is_there =
            cluster.is_empty() || self.spec.placement.cluster.as_deref() == Some(cluster) || there().next().is_some();
        let named = match &self.spec.models {
            Models::Named(names) if is_there => &names[..],
            _ => &[],
        };
        named.iter().chain(there().flat_map(|(_, listed)| listed))
    }
}

impl Project {
    fn resolve(&self, name: &str) -> Vec<String> {
        let own = spellings(name).into_iter().find(|name| self.models.contains_key(name));
        let resolved = ModelSpec::resolve(own.as_deref().unwrap_or(name), |name| self.models.get(name));
        resolved.models.iter().flat_map(|model| spellings(model)).collect()
    }
}

impl Directory {
    /// Sets or, with `None`, removes Models of a project. If `whole`, the project has no others.
    pub fn set_models(&self, project: &str, changes: Vec<(String, Option<ModelSpec>)>, whole: bool) {
        let mut state = self.state.lock();
        let all = &mut state.projects.entry(project.to_owned()).or_default().models;
        all.retain(|_, _| !whole);
        for (name, spec) in changes {
            all.remove(&name);
            all.extend(spec.map(|spec| (name, spec)));
        }
    }

    /// In the order in which they are tried.
    pub fn targets(&self, project: &str, cluster: &str, name: &str) -> Vec<Target> {
        let (state, mut targets) = (self.state.lock(), Vec::<Target>::new());
        let Some(project) = state.projects.get(project) else { return targets };
        for model in project.resolve(name) {
            let found =
                project.providers.iter().filter(|(_, provider)| provider.models(cluster).any(|own| *own == model));
            let providers: BTreeMap<_, _> =
                found.map(|(name, provider)| (name.clone(), provider.spec.clone())).collect();
            if !providers.is_empty() && targets.iter().all(|target| target.model != model) {
                targets.push(Target { providers, model });
            }
        }
        targets
    }

    /// Whether it is a Model that leads to no provider at all.
    pub fn is_dead_end(&self, project: &str, name: &str) -> bool {
        let is_model = self.state.lock().projects.get(project).is_some_and(|project| project.models.contains_key(name));
        is_model && self.targets(project, "", name).is_empty()
    }

    /// Each name that leads to one of the providers that are `shown`, with the first of those.
    pub fn models(&self, project: &str, cluster: &str, shown: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
        let (state, mut served) = (self.state.lock(), BTreeMap::<String, String>::new());
        let Some(project) = state.projects.get(project) else { return served };
        for (name, provider) in project.providers.iter().filter(|(name, _)| shown(name)) {
            for model in provider.models(cluster) {
                let first = served.entry(model.clone()).or_insert_with(|| name.clone());
                if name < first {
                    first.clone_from(name);
                }
            }
        }
        let first =
            |name: &String| Some((name.clone(), project.resolve(name).iter().find_map(|it| served.get(it))?.clone()));
        served.keys().chain(project.models.keys()).filter_map(first).collect()
    }

    /// The models that a provider has now.
    pub fn models_of(&self, project: &str, provider: &str) -> std::collections::BTreeSet<String> {
        let state = self.state.lock();
        let provider = state.projects.get(project).and_then(|project| project.providers.get(provider));
        provider.into_iter().flat_map(|provider| provider.models("")).cloned().collect()
    }
}
