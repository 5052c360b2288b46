use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use super::environment_token::{Destination, read_environment_token};
use super::token::certificate;
use super::{ConfigFlag, JsonFlag, columns, note};
use crate::base::clock::Clock;
use crate::base::files::{Files, read_text};
use crate::base::values::Span;
use crate::config::{Address, Snapshot};
use crate::dev::bench::{Holder, Part, Scratch, Specimen, Stopwatch, measure};
use crate::dev::load::{Measured, Pace, Progress, Target};
use crate::dev::rehearsal::Question;
use crate::dev::signer::Signer;
use crate::dev::starter::ISSUER_KEY;
use crate::dev::who::{Terms, Who};
use crate::identity::jws::Algorithm;

#[derive(clap::Args)]
#[command(mut_arg("time", |time| time.hide(true)))]
pub struct Bench {
    #[command(flatten)]
    config: ConfigFlag,
    /// A running gate's ext_authz, on loopback or as unix:PATH [default: a gate in this process]
    #[arg(long, value_name = "ADDRESS", value_parser = local_address)]
    target: Option<Address>,
    /// Checks a second, whatever the answers do [default: each follows an answer]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    rate: Option<u32>,
    /// The most checks under way at once [default: 1, or 64 with --rate]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    in_flight: Option<u16>,
    /// How long to send checks; 1m at most
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = short_span)]
    duration: Duration,
    /// Evaluate policy for every call, as when no two calls are alike
    #[arg(long, conflicts_with = "target")]
    no_cache: bool,
    #[command(flatten)]
    output: JsonFlag,
    #[command(flatten)]
    question: Question,
    #[command(flatten)]
    who: Who,
    /// Leave its token unbound [default: a DPoP proof on every call, unless --cert is given]
    #[arg(long, conflicts_with_all = ["dpop_key", "cert", "token"])]
    bearer: bool,
    /// Sign the DPoP proofs with this key
    #[arg(long, value_name = "FILE")]
    dpop_key: Option<PathBuf>,
    /// The client certificate that the token is bound to
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// A real token, in place of a description [default, with no description: TOOLGATE_TOKEN]
    #[arg(long, conflicts_with_all = ["Who", "issuer_key"])]
    token: Option<String>,
    /// Sign its token with this key [default: a throwaway; with --target, dev/issuer.key]
    #[arg(long, value_name = "FILE")]
    issuer_key: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    server: String,
    target: Option<String>,
    proofs: bool,
    rate: Option<u32>,
    in_flight: usize,
    checks: usize,
    seconds: f64,
    per_second: f64,
    latency_micros: Latency,
    /// Empty for a running gate.
    steps: Vec<StepCost>,
}

#[derive(Serialize)]
struct Latency {
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

#[derive(Serialize)]
struct StepCost {
    step: Part,
    micros: f64,
}

impl Bench {
    pub async fn run(self) -> Result<bool, String> {
        self.question.time.is_none().ok_or("calls are made now, so `--time` cannot be given")?;
        let (snapshot, mut issuer) = (self.config.load()?, None);
        let specimen = Specimen::new(&self.question, snapshot, |audience| {
            self.holder(snapshot, audience, &mut issuer)
        })?;
        let scratch =
            || Scratch::load((&self.config.config, snapshot), issuer.as_ref(), !self.no_cache);
        let in_flight = self.in_flight.unwrap_or(if self.rate.is_some() { 64 } else { 1 }).into();
        let rate = self.rate.map(f64::from);
        let pace = Pace { count: usize::MAX, in_flight, rate, at_most: self.duration };

        let mut steps = Vec::new();
        let measured = if let Some(address) = &self.target {
            load(address, &specimen, pace).await?
        } else {
            let serving = scratch()?.serve().await?;
            let measured = load(&serving.address, &specimen, pace).await;
            serving.stop().await;
            let (measured, stopwatch) = (measured?, Stopwatch::new(scratch()?, &specimen)?);
            note("timing each step");
            for step in Part::ALL {
                let time = stopwatch.typical(step, (self.duration / 20).min(STEP_TIME)).await?;
                steps.push(StepCost { step, micros: time.as_nanos() as f64 / 1e3 });
            }
            measured
        };
        (!measured.latencies.is_empty()).ok_or("no check was made")?;
        if rate.is_some_and(|rate| measured.per_second() < 0.95 * rate) {
            note("The rate was not held, so the latencies are mostly time spent in a queue.");
        }
        let [p50, p90, p99, p999, max] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|share| measured.micros(share));
        let report = Report {
            target: self.target.as_ref().map(Address::to_string),
            server: specimen.server.clone(),
            proofs: specimen.has_proof(),
            rate: self.rate,
            in_flight,
            checks: measured.latencies.len(),
            seconds: measured.elapsed.as_secs_f64(),
            per_second: measured.per_second(),
            latency_micros: Latency { p50, p90, p99, p999, max },
            steps,
        };
        self.output.print(&report, || report.text());
        Ok(true)
    }

    /// For a described caller, `issuer` gets the key that signed its token.
    fn holder(
        &self,
        snapshot: &Snapshot,
        audience: &str,
        issuer: &mut Option<Signer>,
    ) -> Result<Holder, String> {
        let mut proof_key = self.dpop_key.as_deref().map(Signer::read).transpose()?;
        let certificate_pem = self.cert.as_deref().map(read_text).transpose()?;
        if self.who == Who::default() {
            let token = match (&self.token, &self.target) {
                (Some(token), _) => Some(token.clone()),
                // Without a target, the token does not leave this process.
                (None, None) => std::env::var("TOOLGATE_TOKEN").ok(),
                (None, Some(_)) => read_environment_token(Destination::Endpoint(audience), None)
                    .map_err(|error| error.to_string())?,
            };
            let token = token
                .ok_or("describe the caller, as with `--client` and `--role`, or give `--token`")?;
            return Ok(Holder { token: token.trim().to_owned(), proof_key, certificate_pem });
        }
        if proof_key.is_none() && !self.bearer && self.cert.is_none() {
            proof_key = Some(Signer::generate(Algorithm::Es256)?);
        }
        let key = issuer.insert(match (&self.issuer_key, &self.target) {
            (Some(path), _) => Signer::read(path)?,
            (None, None) => Signer::generate(Algorithm::Es256)?,
            (None, Some(_)) => Signer::read(&self.config.config.with_file_name(ISSUER_KEY))
                .map_err(|cause| {
                    format!(
                        "{cause}; a running gate needs `--token`, or `--issuer-key` to sign one"
                    )
                })?,
        });
        let terms = Terms {
            audience,
            now: Clock::system().now(),
            lifetime: None,
            proof_key: proof_key.as_ref().map(Signer::thumbprint),
            certificate: self.cert.as_deref().map(certificate).transpose()?,
        };
        let claims = self.who.claims(&snapshot.identity.issuers, &terms)?;
        Ok(Holder { token: key.sign(&key.token_header(), &claims)?, proof_key, certificate_pem })
    }
}

/// Tells of its progress each second. Ctrl-C ends it early, with what it has.
async fn load(address: &Address, specimen: &Specimen, pace: Pace) -> Result<Measured, String> {
    let target = Target::ExtAuthz { address: address.clone(), connections: 1, refusal: None };
    let progress = Progress::default();
    let mut measuring = std::pin::pin!(measure(&target, specimen, pace, &progress));
    let mut interrupt = std::pin::pin!(tokio::signal::ctrl_c());
    note(format_args!("sending checks to {address} for {:?}", pace.at_most));
    loop {
        tokio::select! {
            measured = &mut measuring => return measured,
            _ = &mut interrupt, if !progress.is_stopped.get() => progress.is_stopped.set(true),
            () = tokio::time::sleep(Duration::from_secs(1)) => {
                note(format_args!("{} checks so far", progress.answered.get()));
            }
        }
    }
}

impl Report {
    fn text(&self) -> String {
        let Self { checks, seconds, per_second, in_flight, .. } = self;
        let Latency { p50, p90, p99, p999, max } = self.latency_micros;
        let each = if self.proofs { ", each with a fresh DPoP proof" } else { "" };
        let latencies = [p50, p90, p99, p999, max].map(|micros| format!("{micros:.0} µs"));
        let names = ["p50", "p90", "p99", "p99.9", "worst"].map(str::to_owned);
        let mut text = format!(
            "{checks} checks allowed in {seconds:.1} s{each}\n\
             {per_second:.0} a second, with at most {in_flight} in flight\n\n{}",
            columns(&[names.to_vec(), latencies.to_vec()])
        );
        if !self.steps.is_empty() {
            let row =
                |cost: &StepCost| vec![cost.step.to_string(), format!("{:7.1} µs", cost.micros)];
            let rows: Vec<_> = self.steps.iter().map(row).collect();
            text.extend(["\n\nEach step, with no socket:\n", &columns(&rows)]);
        }
        text
    }
}

/// Checks carry a token in the clear, and a network would be most of what is measured.
fn local_address(text: &str) -> Result<Address, String> {
    match Address::parse(text, &Files::beside("".as_ref()))? {
        Address::Tcp(address) if !address.ip().is_loopback() => {
            Err("it must be on loopback; run this on the gate's own machine".into())
        }
        address => Ok(address),
    }
}

fn short_span(text: &str) -> Result<Duration, String> {
    let Span(span) = text.parse()?;
    (!span.is_zero() && span <= Duration::from_mins(1)).ok_or("it is from 1ms to 1m")?;
    Ok(span)
}

const STEP_TIME: Duration = Duration::from_millis(250);

#[cfg(test)]
mod tests {
    #[test]
    fn a_target_must_be_on_this_machine() {
        let is_taken = |text| super::local_address(text).is_ok();
        assert!(
            ["127.0.0.1:9191", "localhost:9191", "[::1]:9191", "unix:a.sock"]
                .into_iter()
                .all(is_taken)
        );
        assert!(!["192.0.2.7:9191", "0.0.0.0:9191", "gate.test:9191"].into_iter().any(is_taken));
    }
}
