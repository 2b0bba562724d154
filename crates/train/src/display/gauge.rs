//! Named numbers as burn-train's metrics.

use std::sync::Arc;

use burn::tensor::{ExecutionError, TensorReadError};
use burn::train::ItemLazy;
use burn::train::metric::{
    Adaptor, Metric, MetricAttributes, MetricMetadata, MetricName, Numeric, NumericAttributes,
    NumericEntry, SerializedEntry,
};

/// The numbers of one step or validation. They are on the host already, so no metric waits for a device.
#[derive(Clone, Default)]
pub(super) struct Readings(pub(super) Vec<(&'static str, f64)>);

impl ItemLazy for Readings {
    fn sync(self) -> Result<Self, ExecutionError> {
        Ok(self)
    }
}

impl Adaptor<Readings> for Readings {
    fn adapt(&self) -> Self {
        self.clone()
    }
}

/// Shows the reading of one name, and its mean since the last validation.
#[derive(Clone)]
pub(super) struct Gauge {
    name: &'static str,
    higher_is_better: bool,
    latest: Option<f64>,
    sum: f64,
    count: usize,
}

impl Gauge {
    pub(super) fn new(name: &'static str, higher_is_better: bool) -> Self {
        Self { name, higher_is_better, latest: None, sum: 0.0, count: 0 }
    }

    fn mean(&self) -> f64 {
        self.sum / self.count.max(1) as f64
    }
}

impl Metric for Gauge {
    type Input = Readings;

    fn name(&self) -> MetricName {
        Arc::new(self.name.into())
    }

    fn attributes(&self) -> MetricAttributes {
        NumericAttributes { unit: None, higher_is_better: self.higher_is_better }.into()
    }

    fn update(
        &mut self,
        readings: &Readings,
        _: &MetricMetadata,
    ) -> Result<SerializedEntry, TensorReadError> {
        let mine = readings.0.iter().find(|(name, value)| *name == self.name && value.is_finite());
        self.latest = mine.map(|&(_, value)| value);
        self.sum += self.latest.unwrap_or(0.0);
        self.count += usize::from(self.latest.is_some());
        self.compute()
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        let formatted = match self.latest {
            None => "…".into(),
            Some(value) if value.abs() >= 1e4 => format!("{value:.0}"),
            Some(value) if value.abs() < 0.01 => format!("{value:.2e}"),
            Some(value) => format!("{value:.3}"),
        };
        Ok(SerializedEntry::new(formatted, self.final_value().serialize()))
    }

    fn clear(&mut self) {
        *self = Self::new(self.name, self.higher_is_better);
    }
}

impl Numeric for Gauge {
    fn value(&self) -> Option<NumericEntry> {
        self.latest.map(NumericEntry::Value)
    }

    fn running_value(&self) -> Option<NumericEntry> {
        (self.count > 0).then(|| NumericEntry::Value(self.mean()))
    }

    fn final_value(&self) -> NumericEntry {
        NumericEntry::Final(self.mean())
    }
}
