//! What the cluster says of a kind, so that the fleet can describe it in the same way.

use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use outrigger_model::kinds::{PrinterColumn, ServedKind};
use serde::Deserialize;

/// None for a kind that is built in, or whose definition the operator may not read.
async fn columns(kube: &kube::Client, resource: &ApiResource) -> kube::Result<Vec<PrinterColumn>> {
    if !resource.group.contains('.') {
        return Ok(Vec::new());
    }
    let definitions = GroupVersionKind::gvk("apiextensions.k8s.io", "v1", "CustomResourceDefinition");
    let definitions = Api::<DynamicObject>::all_with(kube.clone(), &ApiResource::from_gvk(&definitions));
    let definition = match definitions.get(&format!("{}.{}", resource.plural, resource.group)).await {
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => return Ok(Vec::new()),
        found => found?.data,
    };
    let mut versions = definition["spec"]["versions"].as_array().into_iter().flatten();
    let columns =
        versions.find(|version| version["name"] == *resource.version).and_then(|it| it.get("additionalPrinterColumns"));
    columns.map_or(Ok(Vec::new()), Vec::deserialize).map_err(kube::Error::SerdeError)
}

pub async fn describe(kube: &kube::Client, resource: &ApiResource) -> kube::Result<ServedKind> {
    let listed = match resource.group.as_str() {
        "" => kube.list_core_api_resources(&resource.version).await?,
        _ => kube.list_api_group_resources(&resource.api_version).await?,
    };
    let own = listed.resources.into_iter().find(|own| own.name == resource.plural).unwrap_or_default();
    let mut served = ServedKind::default();
    (served.group, served.version) = (resource.group.clone(), resource.version.clone());
    (served.kind, served.plural, served.namespaced) = (own.kind, own.name, own.namespaced);
    (served.short_names, served.categories) = (own.short_names.unwrap_or_default(), own.categories.unwrap_or_default());
    served.columns = columns(kube, resource).await?;
    Ok(served)
}
