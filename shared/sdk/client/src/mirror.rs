//! Not public: an operator's calls.

use outrigger_proto::v1::{
    AdmitCallerRequest, AdmitCallerResponse, CertifyNodeRequest, ListDigestsRequest, ListKindsRequest, Membership,
    ObjectDigest, ReportRequest, ReportResponse, WriteRequest, mirror_service_client::MirrorServiceClient,
};

use crate::{Client, Result, answer};

#[doc(hidden)]
impl Client {
    pub async fn report_mirror(&self, report: ReportRequest) -> Result<ReportResponse> {
        answer(MirrorServiceClient::new(self.control()).report(self.request(report))).await
    }

    pub async fn certify_node(&self, certificate_request: Vec<u8>) -> Result<Membership> {
        let request = self.request(CertifyNodeRequest { certificate_request: certificate_request.into() });
        Ok(answer(MirrorServiceClient::new(self.control()).certify_node(request)).await?.membership.unwrap_or_default())
    }

    pub async fn admit_caller(&self, request: AdmitCallerRequest) -> Result<AdmitCallerResponse> {
        answer(MirrorServiceClient::new(self.control()).admit_caller(self.request(request))).await
    }

    pub async fn write_mirror(&self, request: WriteRequest) -> Result<Vec<String>> {
        Ok(answer(MirrorServiceClient::new(self.control()).write(self.request(request))).await?.refusals)
    }

    pub async fn mirror_digests(&self, kind: &str, fence: i64) -> Result<Vec<ObjectDigest>> {
        let mut all = Vec::<ObjectDigest>::new();
        loop {
            let ObjectDigest { namespace: after_namespace, name: after_name, .. } =
                all.last().cloned().unwrap_or_default();
            let request =
                self.request(ListDigestsRequest { kind: kind.to_owned(), after_namespace, after_name, fence });
            match answer(MirrorServiceClient::new(self.control()).list_digests(request)).await?.objects {
                page if page.is_empty() => return Ok(all),
                page => all.extend(page),
            }
        }
    }

    pub async fn mirrored_kinds(&self) -> Result<Vec<String>> {
        Ok(answer(MirrorServiceClient::new(self.control()).list_kinds(self.request(ListKindsRequest {}))).await?.kinds)
    }
}
