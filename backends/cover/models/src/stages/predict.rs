//! The `predict` stage: steered predictions, a diagnosis, or answers for MR-Bench-H's clips.

use anyhow::Result;
use cover_protocol::annotations;
use cover_protocol::mrbench_h::Item;
use cover_protocol::outputs::{BEST_WEIGHTS, PREDICTIONS};
use cover_protocol::prediction_table::PredictionTable;
use cover_protocol::settings::{PredictSettings, input, stage};
use engine::worker::StageContext;
use nn::tensor_file;
use nn::training::Callbacks;
use sweeps::from_params;

use super::open_corpus;
use crate::{Network, Predictor};

/// Loads the model that the job's `train` dependency has saved, and runs it as the job's settings say.
pub fn run(context: &StageContext, callbacks: &Callbacks) -> Result<()> {
    let training = context.dependency(stage::TRAIN)?;
    let corpus = open_corpus(context)?;
    let backbone_folder = || context.input(input::BACKBONE);
    let network = Network::new(context.device, &training.params, &corpus, backbone_folder)?;
    let (state_dict, _) = tensor_file::read(&training.folder.join(BEST_WEIGHTS))?;
    let predictor = Predictor::new(network, state_dict, corpus)?;
    let corpus = &predictor.corpus;

    match from_params(&context.job.params)? {
        PredictSettings::Steered(choice) => {
            let steering = predictor.steering(choice, callbacks)?;
            eprintln!(
                "steering with α = {} and τ_d = {}",
                steering.alpha, steering.tau_d
            );
            let table = predictor.steered_table(steering, callbacks)?;
            table.save(&context.out.join(PREDICTIONS))
        }
        PredictSettings::Diagnosis { diagnose } => {
            let folder = &context.dependency(stage::ANNOTATE)?.folder;
            let cases = annotations::cases(folder, corpus, corpus.test())?;
            let diagnosis = predictor.diagnose(diagnose.parse()?, &cases, callbacks)?;
            diagnosis.save(&context.out)
        }
        PredictSettings::Clips => {
            let steering = match context.needs.get(stage::PREDICT) {
                Some(steered) => PredictionTable::load(&steered.folder.join(PREDICTIONS))?.steering,
                None => None,
            };
            let items = Item::read_all(context.input(input::ITEMS)?)?;
            let clips = predictor.predict_clips(items, steering, callbacks)?;
            clips.save(&context.out)
        }
    }
}
