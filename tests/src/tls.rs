//! The self-signed certificate that a test network's servers present and its clients trust.

use std::path::PathBuf;
use std::sync::Arc;

use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto, version};

use crate::Namespace;

pub(crate) const SERVER_NAME: &str = "localhost";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsVersion {
    V1_2,
    V1_3,
}

impl TlsVersion {
    pub const ALL: [Self; 2] = [Self::V1_2, Self::V1_3];
}

/// PEM files in the scratch directory.
pub struct Certificate {
    pub certificate_path: PathBuf,
    pub key_path: PathBuf,
}

impl Certificate {
    /// Returns the certificate of the network that `namespace` is in, creating it on first use.
    pub fn get_or_create(namespace: &Namespace) -> Self {
        let directory = namespace.get_directory();
        let (certificate_path, key_path) = (directory.join("cert.pem"), directory.join("key.pem"));
        if !certificate_path.exists() {
            namespace.run_script(&format!(
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2 \
                 -subj /CN={SERVER_NAME} -addext subjectAltName=DNS:{SERVER_NAME} \
                 -addext basicConstraints=critical,CA:FALSE -keyout key.pem -out cert.pem"
            ));
        }
        Self { certificate_path, key_path }
    }

    pub(crate) fn create_connector(&self, tls_version: TlsVersion) -> TlsConnector {
        let certificate = CertificateDer::from_pem_file(&self.certificate_path);
        let mut roots = RootCertStore::empty();
        roots.add(certificate.expect("cannot read cert.pem")).expect("cert.pem is invalid");
        let protocol_version = match tls_version {
            TlsVersion::V1_2 => &version::TLS12,
            TlsVersion::V1_3 => &version::TLS13,
        };
        #[expect(deprecated, reason = "the tests do not need post-quantum key exchange")]
        let mut provider = crypto::ring::default_provider();
        // ring implements P-256 in assembly, whereas its X25519 is slow in an unoptimized build.
        provider.kx_groups = vec![crypto::ring::kx_group::SECP256R1];
        let mut config = ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[protocol_version])
            .expect("ring supports TLS 1.2 and 1.3")
            .with_root_certificates(roots)
            .with_no_client_auth();
        // Each connection stands for a different client.
        config.resumption = Resumption::disabled();
        Arc::new(config).into()
    }
}
