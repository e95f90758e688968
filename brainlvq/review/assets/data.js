// The JSON that brainlvq/review/page.py embeds in the page.
export const { studies, measures, legends, covariates, regions } = JSON.parse(
  document.getElementById("data").textContent,
);

export const LESION_LABEL = 4;
