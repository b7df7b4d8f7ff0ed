"""Help and an example for each question of the assessment."""

# key: (what is being asked, an example of an answer)
GUIDANCE = {
    "title": ("It heads the report.", "Readmission risk model, 2026"),
    "controller": (
        "The organisation that decides why and how the data is used.",
        "The hospital trust",
    ),
    "purpose": (
        "Say what the model decides or informs, and who can get at its weights.",
        "It flags patients for a follow-up call. Twelve clinics get a copy.",
    ),
    "data": (
        "The people, the kinds of field, the period and the source.",
        "Stays of 40,000 adults in 2025: age, diagnoses and lab results, from our own records.",
    ),
    "special_categories": (
        "Such data raises the harm if someone is found to be in it.",
        "Yes, for health, ethnic origin, religion, politics, sex life or biometrics",
    ),
    "lawful_basis": (
        "The ground in law for training on the data. Ask your data protection officer.",
        "Public task, for a public hospital planning its care",
    ),
    "retention": (
        "The models that are not released reveal more than the one that is.",
        "The data: five years. The other models: until release. The released one: two years.",
    ),
    "necessity": (
        "Show that the purpose cannot be met with less personal data.",
        "A rule based on age alone missed half of the readmissions.",
    ),
    "why_epsilon": (
        "Weigh the gain in usefulness against the rise in risk. 'What it means' has both.",
        "At ε 1 it is 6 points better than at 0.3, and ε 3 would add only one more.",
    ),
    "rights": (
        "Include what happens to the model when someone objects or asks for erasure.",
        "Our privacy notice covers it. Objectors are left out of the next training.",
    ),
    "consultation": (
        "The people concerned or their representatives, and any specialists.",
        "The patient council, in May. It asked that no insurer gets the model.",
    ),
    "several_records": (
        "ε protects one unit, such as a row. Someone with several is protected less.",
        "Yes, if a row is a stay and a patient can come back",
    ),
    "noise_by": (
        "The guarantee rests on whoever adds the noise doing so honestly.",
        "The organisation that holds the data, if it trains the model itself",
    ),
    "noise_verified": (
        "A check by someone other than the author of the training code.",
        "Yes, after a code review and a run that dpmerge watched",
    ),
    "trusted": (
        "ε gives no protection against anyone who sees these.",
        "Three data scientists, and the administrators of the training server.",
    ),
    "pretraining": (
        "ε does not protect the data that the starting model was trained on.",
        "Yes, if it was fine-tuned from a downloaded model",
    ),
    "vertical": (
        "Finding out which people two organisations share is a disclosure of its own.",
        "Yes, if a bank's columns were joined to an insurer's",
    ),
    "fitted": (
        "Anything that was computed from the data without noise is outside ε.",
        "Yes, if the inputs were scaled by the data's own mean",
    ),
    "private_validation": (
        "The validation data is what the scores here are measured on. No ε protects it.",
        "Yes, if it was held back from the same patients' records",
    ),
    "other_runs": (
        "Everything that is published from one dataset adds up.",
        "Yes, if last year's model or a table of counts was published",
    ),
    "counts_tuning": (
        "Picking the best of several models reveals a little about them all. Most policies leave "
        "that out. With Yes, every page shows the larger ε of all the models together.",
        "No, unless your policy asks for an end-to-end guarantee",
    ),
    "input_privacy": (
        "The noise protects only what is released.",
        "Names are removed on export. Training runs on one encrypted server.",
    ),
    "output_privacy": (
        "Contracts, access limits, and what users of the model get to see.",
        "Clinics sign a contract that forbids passing it on.",
    ),
    "dpo_advice": (
        "In the officer's own words.",
        "Release, provided that the privacy notice is updated first.",
    ),
    "dpo": ("Who gave that advice.", "A name and a role"),
    "advice_followed": (
        "If the advice is overruled, the reasons must be on record.",
        "Accepted. Updating the notice is listed as an action.",
    ),
    "review_on": ("Review it sooner if the data or the purpose changes.", "A year from today"),
}
