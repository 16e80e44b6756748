//! An S3 bucket, for the parts of artifacts. They are encrypted before they come here.

use std::time::Duration;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect},
    rt::TokioExecutor,
};
use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder},
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse, HttpService,
    },
    path::Path,
};
use outrigger_identity::{files, tls};
use outrigger_proto::Reason;
use outrigger_runtime::config;
use secrecy::ExposeSecret;
use tonic::Status;

use crate::config::S3;

const TIMEOUT: Duration = Duration::from_secs(30);

/// The crate's own client would bring a second library for TLS.
#[derive(Clone, Debug)]
struct Http(Client<HttpsConnector<connect::HttpConnector>, HttpRequestBody>);

#[tonic::async_trait]
impl HttpService for Http {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let exchange = async {
            let response =
                self.0.request(request).await.map_err(|error| HttpError::new(HttpErrorKind::Request, error))?;
            let (head, body) = response.into_parts();
            let body = body.collect().await.map_err(|error| HttpError::new(HttpErrorKind::Interrupted, error))?;
            Ok(HttpResponse::from_parts(head, body.to_bytes().into()))
        };
        tokio::time::timeout(TIMEOUT, exchange).await.map_err(|error| HttpError::new(HttpErrorKind::Timeout, error))?
    }
}

impl HttpConnector for Http {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

pub struct Bucket {
    store: AmazonS3,
    prefix: Path,
}

/// A machine tries again for as long as the bucket cannot be reached, and gives up at once on a refusal.
fn failure(error: object_store::Error) -> Status {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    tracing::warn!(%error, "a request to the bucket failed");
    match error {
        NotFound { .. } => {
            Reason::Refused.status("the bucket of artifacts, or a part of this one in it, does not exist")
        }
        PermissionDenied { .. } | Unauthenticated { .. } => {
            Reason::Refused.status("the bucket of artifacts refuses control's key")
        }
        _ => Status::unavailable("the bucket of artifacts cannot be used; control's log says why"),
    }
}

impl Bucket {
    pub fn open(settings: &S3) -> anyhow::Result<Self> {
        let tls = match &settings.ca_file {
            Some(file) => tls::web_client_under(&files::read(&file.relative())?).context("s3.ca_file")?,
            None => tls::web_client(tls::system_roots())?,
        };
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().build();
        let (given, file) = (settings.secret_access_key.as_ref(), settings.secret_access_key_file.as_ref());
        let secret = config::secret("s3.secret_access_key", given.map(ExposeSecret::expose_secret), file)?;
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(&settings.bucket)
            .with_region(settings.region.as_deref().unwrap_or("us-east-1"))
            .with_access_key_id(&settings.access_key_id)
            .with_secret_access_key(secret)
            .with_retry(RetryConfig { max_retries: 2, ..RetryConfig::default() })
            .with_http_connector(Http(Client::builder(TokioExecutor::new()).build(connector)));
        if let Some(endpoint) = &settings.endpoint {
            anyhow::ensure!(
                endpoint.starts_with("https://") || endpoint.starts_with("http://"),
                "s3.endpoint must start with https:// or http://"
            );
            builder = builder.with_endpoint(endpoint.trim_end_matches('/')).with_allow_http(true);
        }
        Ok(Self {
            store: builder.build().context("s3")?,
            prefix: settings.prefix.as_deref().unwrap_or("outrigger").into(),
        })
    }

    fn folder(&self, place: &str) -> Path {
        self.prefix.clone().join(place)
    }

    pub async fn put(&self, place: &str, object: &str, data: Vec<u8>) -> Result<(), Status> {
        self.store.put(&self.folder(place).join(object), data.into()).await.map(drop).map_err(failure)
    }

    pub async fn get(&self, place: &str, object: &str) -> Result<Vec<u8>, Status> {
        let found = self.store.get(&self.folder(place).join(object)).await.map_err(failure)?;
        found.bytes().await.map(Vec::from).map_err(failure)
    }

    /// Deletes all in a folder, and so also the parts of tries that were cut off.
    pub async fn clear(&self, place: &str) -> Result<(), Status> {
        let objects = self.store.list(Some(&self.folder(place))).map_ok(|object| object.location);
        self.store.delete_stream(objects.boxed()).try_for_each(|_| std::future::ready(Ok(()))).await.map_err(failure)
    }
}
