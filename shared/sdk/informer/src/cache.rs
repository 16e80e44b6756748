//! The objects, by cluster and by each index.

use std::{
    collections::{BTreeMap, HashMap},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use outrigger_client::Resource;

use crate::Located;

/// A namespace and a name.
type Name = (String, String);
type Values = Box<dyn Fn(&Located) -> Vec<String> + Send>;

fn name_of(object: &Resource) -> Name {
    (object.metadata.namespace.clone(), object.metadata.name.clone())
}

/// What an object keeps when it moves.
pub fn identity(object: &Resource) -> (&str, &str, &str) {
    (&object.metadata.cluster, &object.metadata.namespace, &object.metadata.name)
}

struct Index {
    values: Values,
    filed: HashMap<String, BTreeMap<(String, Name), Arc<Resource>>>,
}

impl Index {
    fn file(&mut self, found: &Located, is_present: bool) {
        // An object on which the function panics is filed under nothing.
        for value in catch_unwind(AssertUnwindSafe(|| (self.values)(found))).unwrap_or_default() {
            let (objects, key) =
                (self.filed.entry(value.clone()).or_default(), (found.cluster.clone(), name_of(&found.object)));
            if is_present {
                objects.insert(key, found.object.clone());
            } else if (objects.remove(&key), objects.is_empty()).1 {
                self.filed.remove(&value);
            }
        }
    }
}

#[derive(Default)]
pub struct Cache {
    clusters: BTreeMap<String, BTreeMap<Name, Arc<Resource>>>,
    /// Where each object is whose key has no cluster, and which so can move.
    homes: HashMap<Name, String>,
    indexes: HashMap<String, Index>,
}

impl Cache {
    /// What it has of an object, wherever that is.
    pub fn find(&self, object: &Resource) -> Option<Located> {
        let (cluster, name) = (&object.metadata.cluster, name_of(object));
        let cluster = if cluster.is_empty() { self.homes.get(&name)? } else { cluster };
        Some(Located { cluster: cluster.clone(), object: self.clusters.get(cluster)?.get(&name)?.clone() })
    }

    pub fn remove(&mut self, object: &Resource) -> Option<Located> {
        let (old, name) = (self.find(object)?, name_of(object));
        self.homes.remove(&name);
        let objects = self.clusters.get_mut(&old.cluster)?;
        objects.remove(&name);
        if objects.is_empty() {
            self.clusters.remove(&old.cluster);
        }
        self.indexes.values_mut().for_each(|index| index.file(&old, false));
        Some(old)
    }

    /// Gives what it replaces.
    pub fn insert(&mut self, found: &Located) -> Option<Located> {
        let (old, name) = (self.remove(&found.object), name_of(&found.object));
        if found.object.metadata.cluster.is_empty() {
            self.homes.insert(name.clone(), found.cluster.clone());
        }
        self.clusters.entry(found.cluster.clone()).or_default().insert(name, found.object.clone());
        self.indexes.values_mut().for_each(|index| index.file(found, true));
        old
    }

    pub fn get(&self, cluster: &str, namespace: &str, name: &str) -> Option<Arc<Resource>> {
        self.clusters.get(cluster)?.get(&(namespace.to_owned(), name.to_owned())).cloned()
    }

    pub fn list(&self, cluster: Option<&str>) -> Vec<Located> {
        let clusters: Vec<_> = match cluster {
            Some(cluster) => self.clusters.get_key_value(cluster).into_iter().collect(),
            None => self.clusters.iter().collect(),
        };
        let objects =
            clusters.into_iter().flat_map(|(cluster, objects)| objects.values().map(move |object| (cluster, object)));
        objects.map(|(cluster, object)| Located { cluster: cluster.clone(), object: object.clone() }).collect()
    }

    pub fn clusters(&self) -> Vec<String> {
        self.clusters.keys().filter(|cluster| !cluster.is_empty()).cloned().collect()
    }

    pub fn add_index(&mut self, name: String, values: Values) {
        let mut index = Index { values, filed: HashMap::new() };
        self.list(None).iter().for_each(|found| index.file(found, true));
        self.indexes.insert(name, index);
    }

    pub fn by_index(&self, name: &str, value: &str) -> Option<Vec<Located>> {
        let objects = self.indexes.get(name)?.filed.get(value).into_iter().flatten();
        Some(
            objects
                .map(|((cluster, _), object)| Located { cluster: cluster.clone(), object: object.clone() })
                .collect(),
        )
    }
}
